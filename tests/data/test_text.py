import numpy as np
import pytest

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.data.dataset import from_arrays, open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.runtime.sequences import padding_mask
from planc.runtime.session import InputSpec
from tests.texts import encoder, write_tokenizer

TEXT = "w4 w5 w6\nw7\nw8 w9 w10 w11 w12\n"
INTEGER, FLOAT = np.dtype(np.int64), np.dtype(np.float32)
IDS, MASK, TYPES, POSITIONS = (
    InputSpec(name, INTEGER, ("batch", "total" if "mask" in name else "tokens"))
    for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
)
CACHE = InputSpec("past_key_values.0.key", FLOAT, ("batch", 2, "past", 4))
SWITCH = InputSpec("use_cache_branch", np.dtype(bool), (1,))


def opened(folder, text=TEXT, model=(IDS, MASK), samples=None, **settings):
    (folder / "text.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    tokenizer = write_tokenizer(folder / "tokenizer.json", **settings)
    model = model if isinstance(model, tuple) else load(model).graph
    return open_dataset(DataSpec(tokenizer=str(tokenizer), samples=samples), model, folder / "text.txt")


def listed(feeds):
    return {name: array.tolist() for name, array in feeds.items()}


def padded(width, left=False):
    ids = np.array([row + [0] * (width - len(row)) for row in ([2, 4, 5, 6, 3], [2, 7, 3], [2, 8, 9, 10, 11, 12, 3])])
    ids = ids[:, ::-1] if left else ids
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


def test_a_batch_is_padded_to_its_own_longest_text_whatever_the_tokenizer_sets(tmp_path):
    padding = {"strategy": {"Fixed": 16}, "direction": "Left", "pad_id": 1, "pad_type_id": 0, "pad_token": "[UNK]"}
    truncation = {"max_length": 4, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    dataset = opened(tmp_path, padding=padding, truncation=truncation)
    assert dataset.lengths.tolist() == [5, 3, 7]
    assert listed(dataset.batch([1, 0])) == {
        "input_ids": [[2, 7, 3, 1, 1], [2, 4, 5, 6, 3]],
        "attention_mask": [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]],
    }
    assert dataset.typical()["input_ids"].shape == (1, 5)


def test_types_positions_and_an_empty_cache_are_filled_in(tmp_path):
    feeds = opened(tmp_path, model=(IDS, MASK, TYPES, POSITIONS, CACHE, SWITCH)).batch([0, 1])
    assert feeds["position_ids"].tolist() == [[0, 1, 2, 3, 4], [0, 1, 2, 2, 2]]
    assert feeds["token_type_ids"].tolist() == [[0] * 5] * 2
    assert (feeds[CACHE.name].shape, feeds[CACHE.name].dtype) == ((2, 2, 0, 4), FLOAT)
    assert not feeds[SWITCH.name].any()
    assert padding_mask(feeds).sum(axis=1).tolist() == [5, 3]


def test_blank_lines_a_byte_order_mark_and_line_ends_change_nothing(tmp_path):
    clean = opened(tmp_path).fingerprint()
    dataset = opened(tmp_path, "\ufeffw4 w5 w6 \r\n\r\n \t\r\nw7\r\ufeffw8 w9 w10 w11 w12")
    assert dataset.fingerprint() == clean != opened(tmp_path, TEXT + "w4").fingerprint()
    assert dataset.name(1).endswith("text.txt:4")


def test_a_sample_count_draws_the_same_lines_as_a_later_spread(tmp_path):
    text = "\n".join(f"w{number}" for number in range(4, 40))
    assert opened(tmp_path, text, samples=5).fingerprint() == opened(tmp_path, text).spread(5).fingerprint()


@pytest.mark.parametrize("model", [encoder(positions=5), encoder(positions=7, first_position=2), encoder(length=5)])
def test_long_texts_are_cut_to_the_models_length_and_keep_their_last_token(tmp_path, model):
    with gathering() as notes:
        dataset = opened(tmp_path, model=model)
    assert dataset.batch([2])["input_ids"].tolist() == [[2, 8, 9, 10, 3]]
    assert len(notes) == 1
    assert "1 of 3 texts are cut to the 5 tokens" in notes[0]


def test_a_fixed_length_is_filled_up(tmp_path):
    assert opened(tmp_path, model=encoder(length=8)).batch([1])["attention_mask"].tolist() == [[1] * 3 + [0] * 5]


def test_a_model_without_a_mask_never_sees_padding(tmp_path):
    dataset = opened(tmp_path, TEXT + "w13", (IDS,))
    assert [group.tolist() for group in dataset.groups(8)] == [[1, 3], [0], [2]]
    assert [feeds["input_ids"].shape[1] for feeds in dataset.batches(8, "")] == [5, 3, 7, 3]
    assert dataset.batch([0, 1])["input_ids"].all()


def test_groups_hold_samples_of_like_length_within_both_limits(tmp_path):
    dataset = opened(tmp_path, TEXT * 2)
    assert [group.tolist() for group in dataset.groups(4)] == [[1, 4, 0, 3], [2, 5]]
    assert [group.tolist() for group in dataset.groups(4, tokens=10)] == [[1, 4], [0, 3], [2], [5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " \n\n"}, "text.txt: is empty"),
        ({"text": "w4".encode("utf-16")}, "text.txt: is not text in UTF-8"),
        ({"model": encoder(vocabulary=10)}, "tokenizer.json: gives the id 12, but the embedding table .* only 10 rows"),
        ({"model": (IDS, InputSpec("pixels", FLOAT, ("batch", 3, 8, 8)))}, "cannot fill the model's 'pixels'"),
        ({"model": (InputSpec("x", FLOAT, ("batch", 8)),)}, "takes no token ids"),
        ({"pre_tokenizer": {"type": "Unheard"}}, "tokenizer.json: is not a usable tokenizer"),
    ],
)
def test_text_that_cannot_feed_the_model_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, **options)


def test_text_needs_its_tokenizer(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    with pytest.raises(InputError, match="needs a tokenizer"):
        open_dataset(None, [IDS, MASK], tmp_path / "text.txt")
    with pytest.raises(InputError, match=r"absent\.json: cannot be read"):
        open_dataset(DataSpec(tokenizer=str(tmp_path / "absent.json")), [IDS, MASK], tmp_path / "text.txt")


@pytest.mark.parametrize("width", [7, 32, 128])
@pytest.mark.parametrize("names", [("input_ids", "attention_mask"), ("input_ids",)])
def test_arrays_give_the_batches_of_their_text_however_far_they_are_padded(tmp_path, width, names):
    inputs = (IDS, MASK, TYPES, POSITIONS, CACHE)
    np.savez(tmp_path / "data.npz", **{name: padded(width)[name] for name in names})
    arrays, text = open_dataset(None, inputs, tmp_path / "data.npz"), opened(tmp_path, model=inputs)
    assert arrays.lengths.tolist() == [5, 3, 7]
    for rows in ([1], [0, 1], [2, 1]):
        assert listed(arrays.batch(rows)) == listed(text.batch(rows))


def test_padding_in_front_is_trimmed_and_stays_in_front():
    feeds = from_arrays(padded(16, left=True), [IDS, MASK, POSITIONS]).batch([0, 1])
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
    assert feeds["position_ids"][1].tolist() == [0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("inputs", "extra"),
    [
        ([InputSpec(spec.name, INTEGER, ("batch", 16)) for spec in (IDS, MASK)], {}),
        ([IDS, MASK, InputSpec("boxes", FLOAT, ("batch", "other", 4))], {"boxes": np.zeros((3, 16, 4))}),
        ([IDS, InputSpec("mask", INTEGER, IDS.shape)], {"mask": 1 - padded(16)["attention_mask"]}),
    ],
    ids=["fixed", "an axis that may be the tokens", "a mask that marks the padding"],
)
def test_arrays_stay_whole_where_trimming_might_be_wrong(inputs, extra):
    assert from_arrays(padded(16) | extra, inputs).batch([1])["input_ids"].shape == (1, 16)


def test_a_filled_cache_is_used_as_it_is_and_needs_its_mask():
    arrays = {"input_ids": np.full((3, 2), 5), CACHE.name: np.ones((3, 2, 4, 4))}
    feeds = from_arrays(arrays | {"attention_mask": np.tile([0, 1, 1, 1, 1, 0], (3, 1))}, [IDS, MASK, CACHE]).batch([0])
    assert (feeds["attention_mask"].shape, padding_mask(feeds).tolist()) == ((1, 6), [[True, False]])
    with pytest.raises(InputError, match="holds a filled cache, but not 'attention_mask'"):
        from_arrays(arrays, [IDS, MASK, CACHE])
