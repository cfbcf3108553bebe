import numpy as np
import pytest

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.runtime.feeds import random_feeds, resolve_shapes
from planc.runtime.session import InputSpec

IMAGE = InputSpec("image", np.dtype(np.float16), ("batch", 3, "height", ""))
IDS, MASK = (InputSpec(name, np.dtype(kind), ("batch", "tokens")) for name, kind in (("ids", "i8"), ("mask", "?")))
FIXED = InputSpec("scale", np.dtype(np.float32), (2,))
SOUND = InputSpec("sound", FIXED.dtype, ("batch", "sequence_length"))
DECODER = [
    InputSpec("input_ids", IDS.dtype, ("batch", "sequence")),
    InputSpec("past_key_values.0.key", FIXED.dtype, ("batch", 2, "past", 4)),
    InputSpec("attention_mask", IDS.dtype, ("batch", "past + sequence")),
    InputSpec("position_ids", IDS.dtype, ("", "")),
    InputSpec("use_cache_branch", MASK.dtype, (1,)),
]


def test_sizes_come_from_the_model_the_batch_default_and_shared_axis_names():
    assert resolve_shapes([InputSpec("x", FIXED.dtype, ("n", 5)), FIXED], {}) == {"x": (1, 5), "scale": (2,)}
    assert resolve_shapes([FIXED, IMAGE], {"": [2, 3, 8, 9]})["image"] == (2, 3, 8, 9)
    assert resolve_shapes([MASK, IDS], {"ids": [4, 7]}) == {"mask": (4, 7), "ids": (4, 7)}


@pytest.mark.parametrize(
    ("inputs", "shapes", "message"),
    [
        ([IMAGE], {}, "(?s)'image'.*--shape image=1,3,SIZE,SIZE"),
        ([IMAGE], {"image": [1, 4, 8, 8]}, r"'image': --shape gives \[1, 4, 8, 8\]"),
        ([IMAGE], {"": [8, 8]}, "'image': --shape gives"),
        ([IMAGE], {"imag": [1, 3, 8, 8]}, "Nearest: 'image'"),
        ([IMAGE, SOUND], {"": [1, 8]}, "which input"),
        ([IMAGE, SOUND, MASK], {}, "(?s)'image', 'sound', 'mask'.*image=1,3,SIZE,SIZE --shape sound=1,SIZE"),
        ([IMAGE], {"": [1, 3, 10**6, 10**6]}, "limit"),
    ],
)
def test_a_size_that_is_missing_or_wrong_is_refused(inputs, shapes, message):
    with pytest.raises(InputError, match=message):
        random_feeds(inputs, shapes)


def test_feeds_are_seeded_and_valid_as_ids_and_masks():
    inputs = [IDS, MASK, FIXED, InputSpec("flag", MASK.dtype, ()), InputSpec("gain", IMAGE.dtype, ())]
    feeds, again, other = (random_feeds(inputs, {"ids": [8, 16]}, seed) for seed in (0, 0, 1))
    assert [array.dtype for array in feeds.values()] == [spec.dtype for spec in inputs]
    assert set(feeds["ids"].ravel()) == {0, 1}
    assert feeds["mask"][:, 0].all()
    assert all(np.array_equal(feeds[name], again[name]) for name in feeds)
    assert not np.array_equal(feeds["scale"], other["scale"])


@pytest.mark.parametrize(
    ("shapes", "batch", "length", "past", "assumed"),
    [
        ({}, 1, 32, 0, ["sizes are for 32 tokens and an empty cache"]),
        ({"": [3, 8]}, 3, 8, 0, ["sizes are for an empty cache"]),
        ({"input_ids": [1, 1], "past_key_values.0.key": [1, 2, 9, 4]}, 1, 1, 9, []),
        ({"input_ids": [1, 2], "attention_mask": [1, 7]}, 1, 2, 5, []),
    ],
)
def test_a_decoder_gets_a_usual_size_and_feeds_that_fit_each_other(shapes, batch, length, past, assumed):
    with gathering() as notes:
        ids, cache, mask, positions, switch = random_feeds(DECODER, shapes).values()
    assert [text.partition(";")[0] for text in notes] == assumed
    assert (ids.shape, cache.shape, mask.shape) == ((batch, length), (batch, 2, past, 4), (batch, past + length))
    assert mask[0].all()
    assert (np.diff(mask) <= 0).all()
    assert positions.tolist() == [list(range(past, past + length))] * batch
    assert switch.tolist() == [past > 0]


def test_embeddings_and_a_second_sequence_get_the_usual_length_too():
    states = InputSpec("encoder_hidden_states", FIXED.dtype, ("batch", "encoder_sequence", 8))
    inputs = [DECODER[0], states, InputSpec("encoder_attention_mask", IDS.dtype, states.shape[:2])]
    assert list(resolve_shapes(inputs, {}).values()) == [(1, 32), (1, 32, 8), (1, 32)]
    assert resolve_shapes([states], {}) == {states.name: (1, 32, 8)}


def test_the_cache_of_an_encoder_is_as_long_as_its_states():
    inputs = [
        InputSpec("input_ids", np.dtype(np.int64), ("batch", "tokens")),
        InputSpec("encoder_hidden_states", np.dtype(np.float32), ("batch", "sequence", 8)),
        InputSpec("past_key_values.0.decoder.key", np.dtype(np.float32), ("batch", 2, "past", 4)),
        InputSpec("past_key_values.0.encoder.key", np.dtype(np.float32), ("batch", 2, "encoded", 4)),
    ]
    sizes = resolve_shapes(inputs, {"encoder_hidden_states": (1, 50, 8)})
    assert list(sizes.values())[2:] == [(1, 2, 0, 4), (1, 2, 50, 4)]
