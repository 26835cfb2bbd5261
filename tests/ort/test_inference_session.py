"""`nnkiln.onnxruntime` beside ONNX Runtime itself, call for call."""

import copy
import pickle
import sys
import threading

import nnkiln.onnxruntime as ort
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import nnkiln
from small_models import mlp, model

X = np.linspace(-1, 1, 12, dtype="f").reshape(3, 4)


def two_outputs():
    source = model(
        """g (float[batch, 4] x, int64[?] n) => (float[batch, width] y, int64[?] m, double z) {
            y = MatMul(x, w)  m = Neg(n)  s = ReduceSum<keepdims = 0>(x)  z = Cast<to = 11>(s)
        }""",
        w=(4, 5),
    )
    source.producer_name, source.doc_string, source.graph.doc_string = "a test", "é", "graph"
    helper.set_model_props(source, {"alphabet": "a\nb\n汉", "empty": ""})
    return source


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("session") / "model.onnx"
    onnx.save(two_outputs(), path)
    return path


def both(source, **options):
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return ort.InferenceSession(data, **options), onnxruntime.InferenceSession(data, **options)


def arguments(session):
    return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]


def assert_same(found, expected):
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


FEED = {"x": X, "n": np.array([1, -2])}


def test_the_signature_and_metadata_are_onnx_runtimes(file):
    ours, theirs = both(str(file), providers=["CPUExecutionProvider"])
    assert arguments(ours) == arguments(theirs)
    for key, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), key), key
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    assert nnkiln.InferenceSession is ort.InferenceSession


@pytest.mark.parametrize("names", [None, [], ["m"], ("z", "y", "z")])
def test_any_outputs_in_any_order(file, names):
    ours, theirs = both(file)
    assert_same(ours.run(names, FEED), theirs.run(names, FEED))


def test_lists_strided_arrays_and_values_are_inputs(file):
    ours, theirs = both(file)
    expected = theirs.run(None, FEED)
    assert_same(ours.run(None, {"x": X.tolist(), "n": [1, -2]}), expected)
    assert_same(ours.run(None, FEED | {"x": np.asfortranarray(X)}), expected)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert_same([y.numpy() for y in ours.run_with_ort_values(None, values)], expected)
    answers, done = [], threading.Event()
    ours.run_async(None, FEED, lambda *given: (answers.extend(given), done.set()), "mine")
    assert done.wait(60) and answers[1:] == ["mine", ""]
    assert_same(answers[0], expected)


def test_io_binding(file):
    results = []
    for session in both(file):
        binding, y = session.io_binding(), np.zeros((3, 5), "f")
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
        binding.bind_cpu_input("n", FEED["n"])
        binding.bind_output("m")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        results.append([y, *binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy()])
    assert_same(*results)


def test_a_library_its_bytes_or_its_network_is_a_model(file, tmp_path):
    library, theirs = nnkiln.compile(file, tmp_path / "m.so"), onnxruntime.InferenceSession(file)
    for given in library, library.read_bytes(), nnkiln.load(library):
        session = ort.InferenceSession(given)
        assert arguments(session) == arguments(theirs)
        assert_same(session.run(None, FEED), theirs.run(None, FEED))


class Subclass(ort.InferenceSession):
    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.note = "kept"


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_session_can_be_pickled(file, clone):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    for source in file, file.read_bytes():
        session = Subclass(source, sess_options=options)
        other = clone(session)
        assert (other.note, other.get_session_options().intra_op_num_threads) == ("kept", 1)
        assert other._network.threads == 1
        assert_same(other.run(None, FEED), session.run(None, FEED))


def test_an_extent_can_be_fixed_by_name(file):
    found = []
    for module in ort, onnxruntime:
        options = module.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 3)
        session = module.InferenceSession(file, options)
        found.append((arguments(session), session.run(None, FEED)))
    assert found[0][0] == found[1][0]
    assert_same(found[0][1], found[1][1])


def test_extents_of_one_name_may_differ():
    text = "g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }"
    ours, theirs = both(model(text))
    for sizes in (2, 2), (2, 3), (4, 4), (1, 5):
        feed = {name: np.arange(size, dtype="f") for name, size in zip("ab", sizes, strict=True)}
        assert_same(ours.run(None, feed), theirs.run(None, feed))


def test_an_input_without_a_rank_takes_any():
    ours, theirs = both(model("g (float[] x) => (float[] y) { y = Neg(x) }"))
    assert arguments(ours) == arguments(theirs)
    for x in X, X[0].tolist(), X[:1]:
        assert_same(ours.run(None, {"x": x}), theirs.run(None, {"x": x}))


@pytest.mark.parametrize("classes", [["cat", "dog", "éel"], [7, 8, 9]])
def test_a_classifier_gives_labels_and_dicts(classes):
    is_text, weights = isinstance(classes[0], str), np.sin(np.arange(12.0)).tolist()
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node(
            "LinearClassifier",
            ["x"],
            ["label", "scores"],
            coefficients=weights,
            intercepts=[0.0] * 3,
            **{"classlabels_strings" if is_text else "classlabels_ints": classes},
            **ml,
        ),
        helper.make_node(
            "ZipMap",
            ["scores"],
            ["maps"],
            **{"classlabels_strings" if is_text else "classlabels_int64s": classes},
            **ml,
        ),
    ]
    key = onnx.TensorProto.STRING if is_text else onnx.TensorProto.INT64
    row = helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, None))
    outputs = [
        helper.make_tensor_value_info("label", key, [None]),
        helper.make_value_info("maps", helper.make_sequence_type_proto(row)),
    ]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", 1, [None, 4])], outputs
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 1)]
    ours, theirs = both(helper.make_model(graph, opset_imports=opsets, ir_version=10))
    assert arguments(ours) == arguments(theirs)
    (labels, maps), (their_labels, their_maps) = (x.run(None, {"x": X}) for x in (ours, theirs))
    assert (labels.dtype, labels.tolist()) == (their_labels.dtype, their_labels.tolist())
    assert maps == [pytest.approx(row, rel=1e-5) for row in their_maps]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["absent"], FEED, r"some of \['y', 'm', 'z'\]"),
        (None, {"x": X}, 'input "n" is missing'),
        (None, FEED | {"x": X.astype("d")}, "has dtype float64"),
        (None, FEED | {"x": X[:, :3]}, 'input "x"'),
        (None, FEED | {"x": [[1], [2, 3]]}, "cannot be an array of float32"),
        (None, [X], "give a dict"),
    ],
)
def test_a_bad_call_is_refused(file, names, feed, message):
    session = ort.InferenceSession(file)
    with pytest.raises(nnkiln.Error, match=message):
        session.run(names, feed)
    assert len(session.run(None, FEED)) == 3


def test_another_device_is_used_only_if_it_is_listed(file):
    with pytest.raises(nnkiln.Error, match=r"none of the providers .* add one of"):
        ort.InferenceSession(file, providers=["TensorrtExecutionProvider"])
    listed = ["CoreMLExecutionProvider", ("CPUExecutionProvider", {"arena_extend_strategy": 1})]
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        assert ort.InferenceSession(file, providers=listed).get_providers() == [listed[1][0]]


def test_what_cannot_be_honoured_is_refused(file):
    for name, value in ("enable_profiling", True), ("optimized_model_filepath", "o.onnx"):
        options = ort.SessionOptions()
        setattr(options, name, value)
        with pytest.raises(nnkiln.Error, match=f"does not support {name}"):
            ort.InferenceSession(file, options)
    with pytest.raises(nnkiln.Error, match=r"nnkiln\.operator"):
        ort.SessionOptions().register_custom_ops_library("custom.so")
    with pytest.raises(nnkiln.Error, match="terminate is set"):
        ort.InferenceSession(file).run(None, FEED, ort.RunOptions(terminate=True))
    with pytest.raises(nnkiln.Error, match="cannot read"):
        ort.InferenceSession(file.with_name("absent.onnx"))
    with pytest.raises(nnkiln.Error, match="is cut short"):
        ort.InferenceSession(file.read_bytes()[:100])


def test_every_option_has_onnx_runtimes_default():
    for kind in "SessionOptions", "RunOptions":
        ours, theirs = (getattr(module, kind)() for module in (ort, onnxruntime))
        for name in dir(theirs):
            if name[0] != "_" and not callable(value := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(value, "value", value), name


def test_we_are_never_our_own_reference(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", ort)
    with pytest.raises(nnkiln.Error, match="stands in for onnxruntime"):
        nnkiln.verify(file)


def test_a_network_says_which_call_was_meant(tmp_path):
    net = nnkiln.load(nnkiln.compile(mlp().SerializeToString(), tmp_path / "mlp.so"))
    for names in None, ["y"]:
        with pytest.raises(nnkiln.Error, match=r"call net.run\(feed\), or use .*InferenceSession"):
            net.run(names, {"x": np.ones((1, 64), "f")})
