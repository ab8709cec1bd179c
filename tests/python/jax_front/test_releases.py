"""When JAX moves a private name, the values stay right, with a warning, or there is an error."""

import ast
import importlib.util
import re
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import mesh_of
from processes import run_code
from shardinit.jax import _accelerate, _frames
from shardinit.jax._accelerate import _accelerated
from shardinit.jax._primitive import _hooks as primitive_hooks

KEY = jax.random.key(4)
HOOKS = Path(_accelerate.__file__).with_name("_hooks.py")


def private_names():
    """What the hooks import from `jax._src`, and all that they take from those modules."""
    nodes = list(ast.walk(ast.parse(HOOKS.read_text())))
    imports = [x for x in nodes if isinstance(x, ast.ImportFrom) and "jax._src" in x.module]
    imported = {alias.name for each in imports for alias in each.names}
    uses = [x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.value, ast.Name)]
    taken = {f"{each.value.id}.{each.attr}" for each in uses if each.value.id in imported}
    return sorted({each.module for each in imports} | taken | {"get_concrete_mesh"})


# The hooks that are attributes of JAX's objects, variables in its frames, or parameters.
OTHER_NAMES = [
    *("._base_array", "parent._weakref", ".ref_allocating", "parent.requires_low"),
    *('"sharding', '"x', '"_is_concrete', '"jax._src.numpy.indexing'),
    *('"donated_invars', '"in_layouts', '"out_shardings', '"compiler_options_kvs', '"inline'),
    *('"copy_semantics', '"DONATE_INPUT'),
]


@pytest.fixture
def rename(monkeypatch):
    """Loads `accelerate` anew with one name changed, which is the same as if JAX had changed it."""
    package = _accelerate.__name__
    public = {f"{package}.{each}" for each in ("_accelerated", "_options", "_report")}

    def loaded():
        return [each for each in sys.modules if each.startswith(f"{package}.")]

    def forget_probes():
        _accelerated._probe_tracing.cache_clear()
        _accelerated._fault_of_eager_calls.cache_clear()

    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, fullname):
            return compile(self.text, self.path, "exec")

    def rename(name):
        loader = Loader(f"{package}._hooks", str(HOOKS))
        pattern = re.escape(name) + (r'(?=")' if name[0] == '"' else r"\b")
        loader.text, count = re.subn(pattern, f"{name}_moved", HOOKS.read_text())
        assert count

        def find_spec(fullname, *_):
            is_hooks = fullname == loader.name
            return importlib.util.spec_from_loader(fullname, loader) if is_hooks else None

        finder = types.SimpleNamespace(find_spec=find_spec)
        monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
        for each in set(loaded()) - public:
            monkeypatch.delitem(sys.modules, each)
            monkeypatch.delattr(_accelerate, each.removeprefix(f"{package}."), raising=False)
        forget_probes()

    sj.accelerate(lambda: None)()
    yield rename
    for each in set(loaded()) - public:
        del sys.modules[each]
    monkeypatch.undo()
    forget_probes()
    sj.accelerate(lambda: None)()  # This puts the real hooks back into JAX.


def init(key):
    return jax.random.uniform(key, (8,))


@pytest.mark.parametrize("name", private_names() + OTHER_NAMES)
def test_without_a_hook_accelerate_warns_and_runs_the_function_or_refuses(name, rename):
    rename(name)
    with pytest.warns(si.JaxVersionWarning, match="runs as it is: its values are JAX's"):
        assert_same_bits(sj.accelerate(init)(KEY), init(KEY))
    with pytest.raises(ValueError, match="no philox values, because accelerate does not work"):
        sj.accelerate(init, algorithm="philox")(KEY)
    with pytest.raises(ValueError, match="strict=True, but accelerate does not work with JAX"):
        sj.accelerate(init, strict=True)(KEY)


@pytest.mark.parametrize("change", ["name", "arithmetic", "arithmetic that the probe misses"])
def test_a_changed_sampler_stays_with_jax_for_threefry_and_is_refused_for_philox(
    change, monkeypatch, request
):
    from shardinit.jax._accelerate._passes._recognize import SAMPLERS

    def draw(key):  # No other test has this shape, so no compiled program is at hand.
        return jax.random.uniform(key, (7, len(change)))

    request.addfinalizer(_accelerated._probe_tracing.cache_clear)
    _accelerated._probe_tracing()
    if change == "name":
        monkeypatch.delitem(SAMPLERS, "_uniform")
    else:
        changed = SAMPLERS["_uniform"]._replace(arithmetic="random_bits ziggurat")
        monkeypatch.setitem(SAMPLERS, "_uniform", changed)
    if change != "arithmetic that the probe misses":
        _accelerated._probe_tracing.cache_clear()
        with pytest.warns(si.JaxVersionWarning, match="does not recognize uniform"):
            assert_same_bits(sj.accelerate(draw)(KEY), draw(KEY))
    with pytest.raises(ValueError, match="no philox values"):
        sj.accelerate(draw, algorithm="philox")(KEY)


class Without:
    """An object of JAX's, less one attribute at the end of a path."""

    def __init__(self, target, path):
        self._target, (self._name, _, self._rest) = target, path.partition(".")

    def __getattr__(self, name):
        if name != self._name:
            return getattr(self._target, name)
        if not self._rest:
            raise AttributeError(name)
        return Without(getattr(self._target, name), self._rest)


def assert_draws_warn_of(hook):
    sharding = NamedSharding(mesh_of(kind=AxisType.Explicit), P("x"))

    def sliced(key):
        return jax.sharding.reshard(sj.normal(key, (8, 8), out_sharding=P("x")), P())[1:]

    with (
        pytest.warns(si.JaxVersionWarning, match=f"no usable .*{hook}"),
        jax.set_mesh(sharding.mesh),
    ):
        made = jax.jit(sj.accelerate(sliced))(KEY)
    assert_same_bits(made, si.generate(4, si.Normal(), (8, 8))[1:])


@pytest.mark.parametrize(
    ("function", "path"),
    [
        ("is_exporting", "lowering_parameters.for_export"),
        ("devices_of", "axis_context"),
        ("notes_on_module", "cached_primitive_lowerings"),
    ],
)
def test_a_draw_warns_of_what_a_lowering_rule_is_no_longer_told(function, path, monkeypatch):
    hook = getattr(primitive_hooks, function)
    lacking = f"module_context.{path}"
    monkeypatch.setattr(primitive_hooks, function, lambda ctx: hook(Without(ctx, lacking)))
    assert_draws_warn_of(path.partition(".")[2] or path)


def test_bits_stay_with_jax_if_a_lowering_rule_is_not_told_its_platform(monkeypatch):
    hook = primitive_hooks.is_for_cpu
    monkeypatch.setattr(primitive_hooks, "is_for_cpu", lambda ctx: hook(Without(ctx, "platforms")))
    with pytest.warns(si.JaxVersionWarning, match="no usable .*platforms"):
        assert jax.jit(sj.accelerate(jax.random.bits))(KEY) == jax.random.bits(KEY)


@pytest.mark.parametrize("name", ["jaxpr", "eqn"])
def test_a_draw_warns_of_a_variable_that_jax_has_renamed(name, monkeypatch):
    def locals_of(*arguments, **options):
        return {key: x for key, x in original(*arguments, **options).items() if key != name}

    original = _frames.locals_of
    monkeypatch.setattr(_frames, "locals_of", locals_of)
    assert_draws_warn_of("jaxpr_subcomp")


def test_a_draw_warns_if_it_cannot_pin_its_sharding(monkeypatch):
    name = "jax._src.interpreters.mlir"
    monkeypatch.setitem(
        sys.modules, name, Without(sys.modules[name], "lower_with_sharding_in_types")
    )
    assert_draws_warn_of("lower_with_sharding_in_types")


def test_samplers_load_no_hook_of_accelerates_and_a_report_starts_no_device():
    code = """
        import sys, jax, shardinit as si, shardinit.jax as sj
        tree = {"w": jax.ShapeDtypeStruct((4,), "float32")}
        sj.plan(tree, {"*": si.Normal()})
        jax.eval_shape(sj.normal, jax.ShapeDtypeStruct((2,), "uint32"))
        accelerated = sj.accelerate(jax.random.normal)
        assert "shardinit.jax._accelerate._hooks" not in sys.modules
        assert accelerated.report(jax.ShapeDtypeStruct((2,), "uint32")).replaced
        jax.config.update("jax_num_cpu_devices", 3)
        print(len(jax.devices("cpu")))
    """
    assert run_code(code, XLA_FLAGS="") == "3\n"


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_jaxs_check_of_key_reuse_finds_what_it_finds_without_accelerate(transform):
    def model(key):
        layers = jax.random.split(jax.random.fold_in(key, 0))
        weights = jax.lax.map(lambda each: init(each)[1:], layers)
        return weights, init(jax.random.fold_in(key, 1))

    expected = model(KEY)
    with jax.debug_key_reuse(True), warnings.catch_warnings(action="error"):
        made = transform(sj.accelerate(model, strict=True))(jax.random.key(4))
        jax.tree.map(assert_same_bits, made, expected)
        with pytest.raises(jax.errors.KeyReuseError):
            transform(sj.accelerate(lambda key: init(key) + init(key)))(jax.random.key(4))


def test_without_jit_the_warning_names_that_setting():
    with jax.disable_jit(), pytest.warns(si.NotAcceleratedWarning, match="jax_disable_jit"):
        assert_same_bits(sj.accelerate(init)(KEY), init(KEY))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_without_jit_philox_has_the_same_values(transform):
    def model(key):
        return jax.lax.map(init, jax.random.split(key)), init(key)

    accelerated = sj.accelerate(model, algorithm="philox")
    expected = np.stack([sj.uniform(key, (8,)) for key in jax.random.split(KEY)])
    with jax.disable_jit():
        layers, head = transform(accelerated)(KEY)
        assert not accelerated.report(KEY).kept
    assert_same_bits(layers, expected)
    assert_same_bits(head, si.generate(4, si.Uniform(), 8))


def test_philox_refuses_a_function_that_turns_jit_off_for_a_draw():
    def debugged(key):
        with jax.disable_jit():
            return init(key)

    with pytest.raises(ValueError, match=r"no philox values.*jax\.disable_jit"):
        sj.accelerate(debugged, algorithm="philox")(KEY)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("setting", ["jax_debug_key_reuse", "jax_disable_jit"])
def test_an_aid_to_debugging_is_not_taken_for_a_change_in_jax(setting):
    _accelerated._probe_tracing.cache_clear()
    _accelerated._fault_of_eager_calls.cache_clear()
    jax.config.update(setting, True)
    try:
        assert sj.accelerate(lambda: np.ones(1), strict=True)() == 1
    finally:
        jax.config.update(setting, False)
