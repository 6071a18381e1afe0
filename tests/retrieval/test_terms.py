"""BM25's terms in scripts with and without spaces."""

import pytest

from st_hardneg.retrieval.bm25 import BM25Index
from st_hardneg.retrieval.terms import split_terms


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Vitamin C, type 2", ["vitamin", "c", "type", "2"]),
        ("Cafe\u0301 ＵＳＢ", ["café", "usb"]),
        ("हिंदी की किताब।", ["हिंदी", "की", "किताब"]),
        ("USB接口，好", ["usb", "接", "口", "接口", "好"]),
        ("ｶﾞｽ・水", ["ガ", "ス", "ガス", "水"]),
        ("กินดี", ["กิ", "น", "ดี", "กิน", "นดี"]),
    ],
)
def test_split_terms(text, expected):
    assert split_terms(text) == expected


@pytest.mark.parametrize(
    ("query", "relevant", "other"),
    [
        ("图书馆几点关门", "市图书馆晚上九点关闭", "地图上没有这家书店"),
        ("猫", "我家的猫很胖", "我家的狗很胖"),
        ("電池の交換方法", "リモコンの電池を交換してください", "この池の魚は大きい"),
        ("도서관은 어디", "도서관이 역 옆에 있다", "서점은 문을 닫았다"),
        ("ห้องสมุดเปิดกี่โมง", "ห้องสมุดกลางเปิดทุกวัน", "วันนี้ฝนตกหนักมาก"),
        ("किताब", "यह किताब नई है", "यह कुतुब मीनार है"),
        ("hepatitis B", "a vaccine for hepatitis B", "hepatitis C"),
    ],
)
def test_bm25_ranks_the_shared_word_first(query, relevant, other):
    hits = BM25Index([other, relevant, "unrelated"]).search([query], 2)
    assert hits.ids[0, 0] == 1 and hits.scores[0, 0] > hits.scores[0, 1]
