import pytest

from gradsurgery_integrations.scene_regimes.labels_file import read_labels

NAMES = ["street/é 1.png", "aerial/2.png"]


def read(tmp_path, text, names=NAMES, encoding="utf-8"):
    path = tmp_path / "labels.csv"
    path.write_bytes(text.encode(encoding))
    return [label for _, label in sorted(read_labels(path, names).items())]


@pytest.mark.parametrize(
    "text",
    [
        "name,label\nstreet/é 1.png,low\naerial/2.png,high\n",
        "\ufeffName;Label\r\n\r\naerial\\2.png ; high\r\nstreet\\e\u0301 1.png;low\r\n;\r\n",
        'My capture\n\nregime\tnote\timage\nlow\t"a\nb"\té 1\nhigh\t\t2.PNG\n',
        '"./street/é 1.png", "low"\n/data/aerial/2.png, high\nother.png,mid',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == ["low", "high"]


def test_numbers_are_ranks_and_case_makes_no_new_regime(tmp_path):
    assert read(tmp_path, "é 1,10\n2,2.0") == [10, 2]
    assert read(tmp_path, "é 1,Low\n2,low.") == ["Low", "Low"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no label for 2 of 2"),
        ("name,label\n2.png,high", "no label for 1 of 2 images, such as 'street/é 1.png'"),
        ("name,label\n2.png,", "line 2: '2.png' has an empty label"),
        ("2.png,high\n2.png,low", "line 2: '2.png' is 'low' here and 'high' above"),
        ("2.png,high,3", "more than two columns"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_a_base_name_that_two_folders_share_is_refused(tmp_path):
    with pytest.raises(ValueError, match="could be 'a/1' or 'b/1'"):
        read(tmp_path, "1,near", names=["a/1", "b/1"])


def test_unreadable_files(tmp_path):
    with pytest.raises(ValueError, match="not a UTF-8 CSV"):
        read(tmp_path, "é 1,low", encoding="utf-16")
    with pytest.raises(FileNotFoundError, match="no labels file"):
        read_labels(tmp_path / "absent.csv", NAMES)
