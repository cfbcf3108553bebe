"""A tokenizer of forty words, and small models that take its tokens."""

import json

from tests.support import build

WORDS = [f"w{number}" for number in range(4, 40)]
PAD, START, END = 0, 2, 3


def write_tokenizer(path, **settings):
    """The word `w7` has the id 7, and each text stands between [CLS] and [SEP]."""
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    content = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", START], "sep": ["[SEP]", END]},
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(content | settings))
    return path


def encoder(vocabulary=40, positions=48, first_position=0, length="T"):
    """Embeddings of words and positions, and an MLP."""
    return build(
        f"(int64[N,{length}] input_ids, int64[N,{length}] attention_mask) => (float[N,{length},8] y)",
        f"""
        counted = CumSum(attention_mask, #1)
        places = Add(counted, #{first_position - 1})
        words = Gather($word_table[{vocabulary},8], input_ids)
        where = Gather($position_table[{positions},8], places)
        x = Add(words, where)
        up = MatMul(x, $w1[8,32])
        hidden = Relu(up)
        y = MatMul(hidden, $w2[32,8])
        """,
    )
