import pytest

from benchmarks.data.labelled_texts import banking77, noisy_ag_news

NEWS = 'label,gt,text,group\n2,3,"Chips, ""fast""\nones",5\n0,0,None,5\n'


def folder_with(root, name, files):
    (root / name).mkdir()
    for file, text in files.items():
        (root / name / file).write_text(text, encoding="utf-8")
    return root


def news(root, text):
    files = {"samples10000valMed.csv": text, "samplesTest.csv": NEWS}
    return noisy_ag_news(folder_with(root, "noisy_ag_news", files))


def test_banking77_numbers_its_classes_by_name(tmp_path):
    files = {"train.csv": "text,category\n£5?,fee\nLost,card\n", "test.csv": "text,category\nA,fee"}
    train, test, classes = banking77(folder_with(tmp_path, "banking77", files))
    assert (train.texts, classes) == (["£5?", "Lost"], ["card", "fee"])
    assert (train.labels.tolist(), test.labels.tolist()) == ([1, 0], [1])


def test_noisy_ag_news_has_the_crowds_labels_and_the_true_ones(tmp_path):
    texts, labels, true = news(tmp_path, "\ufeff" + NEWS).train
    assert (texts, labels.tolist(), true.tolist()) == (
        ['Chips, "fast"\nones', "None"],
        [2, 0],
        [3, 0],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NEWS.replace(",", ";"), "lacks the columns"),
        (NEWS + "1,1", "line 5 does not match"),
        (NEWS + '1,1,"cut', "unexpected end"),
        (NEWS + "7,1,a,5", "unknown class '7'"),
        ("label,gt,text\n", "no rows"),
    ],
)
def test_a_damaged_file_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*download it again"):
        news(tmp_path, text)
