from gradsurgery.rules.table import markdown_table

if __name__ == "__main__":
    print(markdown_table())
