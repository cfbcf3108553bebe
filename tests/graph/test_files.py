"""Files as they arrive, and as they must leave."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import planc
from planc.graph import save, weights
from tests.support import build, chain, find, kept, operand, prune, run, uniform, widths

PAIR = "(float[1,8,4,4] x) => (float[1,4,4,4] y)"


def decorated():
    model = onnx.shape_inference.infer_shapes(chain(32, 32, 4))
    model.doc_string, model.graph.doc_string, model.model_version, model.domain = "model", "graph", 7, "org.example"
    model.producer_name = "exporter"
    for holder in (model, model.graph, model.graph.node[0], model.graph.value_info[0], model.graph.initializer[2]):
        holder.metadata_props.add(key="names", value="{0: 'seed'}")
    model.graph.node[0].doc_string = model.graph.initializer[2].doc_string = model.graph.input[0].doc_string = "kept"
    model.graph.quantization_annotation.add(tensor_name="c1").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="b1"
    )
    return model


def test_a_plan_with_only_a_version_changes_no_byte(tmp_path):
    onnx.save(decorated(), tmp_path / "in.onnx")
    planc.apply({"version": 1}, tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == decorated()


def test_whatever_is_not_pruned_survives():
    model = decorated()
    pruned = prune(model).model
    assert list(pruned.graph.node) == list(model.graph.node)
    assert {tensor.name: tensor.doc_string for tensor in pruned.graph.initializer} == {
        tensor.name: tensor.doc_string for tensor in model.graph.initializer
    }
    assert pruned.graph.value_info[0].metadata_props == model.graph.value_info[0].metadata_props
    assert [size.dim_param or size.dim_value for size in pruned.graph.value_info[0].type.tensor_type.shape.dim] == [
        "N",
        16,
        8,
        8,
    ]
    for each in (model, pruned):
        each.graph.ClearField("initializer")
        each.graph.ClearField("value_info")
    assert pruned == model


@pytest.mark.parametrize("second", ["w", "alias"])
def test_the_users_of_a_kernel_get_one_slice(second):
    body = f"""alias = Identity($w[8,8,1,1])
    f = Conv(x, $wf[8,8,1,1])
    a = Conv(f, w)
    b = Conv(a, {second})
    y = Conv(b, $wy[4,8,1,1])"""
    model = prune(build(PAIR, body), {"version": 1, "layers": {"a": {"keep": 3}}}).model
    assert operand(model, "a", 1).shape[:2] == (3, 3)
    assert find(model, "a").input[1] == find(model, "b").input[1]


def test_weights_in_constant_nodes_without_names_and_out_of_order():
    model = chain(32, 32, 4)
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in model.graph.initializer]
    model.graph.node.extend(constants)
    model.graph.ClearField("initializer")
    for node in model.graph.node:
        node.name = "same" if node.output[0] != "c3" else ""
    result = prune(model)
    assert widths(result) == {"same": 16, "same#3": 16, "c3": 4}
    assert result.model.ByteSize() < model.ByteSize() / 3


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_that_are_also_graph_inputs(ir_version):
    model = chain(32, 4, opset=8 if ir_version == 3 else 13)
    model.ir_version = ir_version
    model.graph.input.extend(
        helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in model.graph.initializer
    )
    assert widths(prune(model))["c1"] == 16


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_behind_cast_and_transpose_keep_their_type(dtype):
    stored = (np.random.default_rng(0).normal(size=(64, 8)) * np.linspace(300, 600, 64)[:, None]).astype(dtype)
    body = "c = Cast<to=1>($w[64,8])\nt = Transpose(c)\nh = MatMul(x, t)\ny = MatMul(h, $wy[64,2])"
    result = prune(build("(float[1,8] x) => (float[1,2] y)", body, w=stored), criterion="weight")
    assert operand(result.model, "c", 0).dtype == dtype
    assert kept(result, "h") == sorted(np.argsort(np.linalg.norm(stored.astype(float), axis=1))[32:])


def test_a_half_precision_graph():
    values = {
        name: np.random.default_rng(0).normal(size=shape).astype(np.float16)
        for name, shape in (("w", (16, 8, 1, 1)), ("v", (4, 16, 1, 1)))
    }
    model = build(PAIR.replace("float", "float16"), "a = Conv(x, $w[16,8,1,1])\ny = Conv(a, $v[4,16,1,1])", **values)
    assert operand(prune(model).model, "a", 1).dtype == np.float16


def test_quantized_codes_scales_and_zero_points_are_cut_together():
    generator = np.random.default_rng(0)
    values = {
        "codes": generator.integers(-127, 127, (16, 8, 1, 1)).astype(np.int8),
        "scales": np.linspace(0.001, 0.1, 16),
        "zeros": np.zeros(16, np.int8),
        "step": 0.5,
        "middle": np.uint8(128),
    }
    body = """
        w = DequantizeLinear<axis=0>($codes[16,8,1,1], $scales[16], $zeros[16])
        a = Conv(x, w)
        q = QuantizeLinear(a, $step[], $middle[])
        d = DequantizeLinear(q, step, middle)
        y = Conv(d, $wy[4,16,1,1])"""
    result = prune(build(PAIR, body, **values), criterion="weight")
    assert [operand(result.model, "w", port).shape[0] for port in range(3)] == [8, 8, 8]
    np.testing.assert_allclose(operand(result.model, "w", 1), values["scales"][kept(result, "a")], rtol=1e-6)
    assert min(kept(result, "a")) > 3
    assert not operand(prune(build(PAIR, body, **values), criterion="weight", mode="zero").model, "w", 0)[0].any()
    with pytest.raises(planc.InputError, match="has zero points"):
        prune(build(PAIR, body, **values | {"zeros": np.ones(16, np.int8)}), mode="zero")


def test_subnormal_weights_become_zeros():
    filters = np.random.default_rng(0).normal(size=(32, 3, 3, 3))
    filters[:, 0] = 1e-41
    assert not operand(prune(chain(32, 4, w1=filters)).model, "c1", 1)[:, 0].any()


def test_typed_fields_and_many_blocks_give_the_same_model(monkeypatch):
    model = chain(32, 48, 4)
    expected = run(prune(model))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            helper.make_tensor(tensor.name, TensorProto.FLOAT, tensor.dims, numpy_helper.to_array(tensor).ravel())
        )
    monkeypatch.setattr(weights, "BLOCK_BYTES", 3000)
    np.testing.assert_array_equal(run(prune(model)), expected)


def save_external(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(chain(32, 32, 4), folder / "m.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return folder / "m.onnx"


def test_external_data_in_a_hugging_face_cache(tmp_path):
    save_external(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1a"), ("weights.bin", "2b")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(run(prune(snapshot / "m.onnx")), run(prune(chain(32, 32, 4))))


def test_a_model_past_the_size_of_one_file_is_saved_twice_without_orphans(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_EMBEDDED_BYTES", 5000)
    monkeypatch.setattr(save, "MAX_IN_MEMORY_BYTES", 5000)
    for ratio in (0.25, 0.5):
        result = planc.apply(uniform(ratio), chain(32, 32, 4), tmp_path / "out.onnx")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".data", ".json", ".onnx"]
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    np.testing.assert_array_equal(run(tmp_path / "out.onnx"), run(result))
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../secret.bin", "outside"),
        ("location", "/etc/hostname", "outside"),
        ("location", "link.bin", "outside"),
        ("location", "gone.bin", "missing"),
        ("offset", "99999999", "ends before"),
        ("offset", "-4", "offset or length"),
        ("length", "8", "offset or length"),
    ],
)
def test_external_data_is_never_read_from_elsewhere(tmp_path, key, value, message):
    path = save_external(tmp_path / "model")
    (tmp_path / "secret.bin").write_bytes(bytes(100_000))
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "secret.bin")
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(planc.InputError, match=message):
        planc.report(path)


def test_both_exporters_give_the_same_names():
    legacy, dynamo = chain(8, 8, 4), chain(8, 8, 4)
    find(legacy, "c1").name = "/features/features.1/conv/conv.0/conv.0.0/Conv"
    find(legacy, "c2").name = "/blocks.0/attn/Conv"
    find(dynamo, "c1").metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'features.1.conv.0.1', 'bn']")
    find(dynamo, "c1").input[1] = dynamo.graph.initializer[0].name = "features.1.conv.0.0.weight"
    find(dynamo, "c2").metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'blocks.0.attn', 'conv2d']")
    assert list(widths(legacy)) == list(widths(dynamo)) == ["features.1.conv.0.0", "blocks.0.attn", "c3"]


def test_a_node_that_breaks_its_specification_is_a_clear_error():
    model = build(PAIR, "a = Conv(x, $w[8,8,1,1])\ns = Slice(a, #[0])\ny = Conv(s, $v[4,8,1,1])")
    with pytest.raises(planc.InputError):
        prune(model)


def test_an_opset_out_of_range_is_a_clear_error():
    model = chain(8, 4)
    model.opset_import[0].version = 2**40
    with pytest.raises(planc.InputError, match="opset"):
        planc.report(model)
