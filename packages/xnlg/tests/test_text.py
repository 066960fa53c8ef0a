"""Answer offsets, punctuation and word tokenization."""

import pytest

from xnlg import Request
from xnlg.text.typesetting import tokenize_like_xlm, typeset_text


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("In 2012 the club had 12 members.", "12", "In 2012 the club had _ members."),
        ("Of 12,000 fans, 3.12 or 12.", "12", "Of 12,000 fans, 3.12 or _."),
        ("The category has a cat.", "cat", "The category has a _."),
        ("2012年俱乐部有12名会员。", "12", "2012年俱乐部有_名会员。"),
        ("他住在北京市。", "北京", "他住在_市。"),
        ("ฉันอยู่กรุงเทพมานาน", "กรุงเทพ", "ฉันอยู่_มานาน"),
        ("그는 서울에서 산다.", "서울", "그는 _에서 산다."),
        ("It costs US$5.", "$5", "It costs US_."),
        ("It opened in 2012.", "12", None),
        ("It is education.", "cat", None),
    ],
)
def test_an_answer_is_located_as_whole_words(text, answer, expected):
    context = Request(text, answer).get_answer_context()
    assert (context and "_".join(context)) == expected


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("zh", "他有 1,000 个 , 对吗?", "他有1,000个，对吗？"),
        ("zh", "谁写了 Harry Potter?", "谁写了Harry Potter？"),
        ("zh", "世卫组织(WHO) 2020", "世卫组织（WHO）2020"),
        ("fr", "Qui  est-ce ?", "Qui est-ce ?"),
    ],
)
def test_typesetting_restores_full_width_punctuation(language, text, expected):
    assert typeset_text(text, language) == expected


def test_xlm_tokenization_lowercases_and_splits_words():
    assert tokenize_like_xlm("L'été, à Paris.", "fr") == "l' ete , a paris ."
    assert tokenize_like_xlm("我们喜欢北京，对吗？", "zh") == "我们 喜欢 北京 , 对 吗 ?"
