"""The reference trainer. Kept free of imports so that the command line's help is quick."""
