"""Steps that PyTorch shows to no mode, or shows otherwise on meta: right, or refused by name."""

import threading

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import Holder, assert_same_model, refused

pytestmark = [
    pytest.mark.filterwarnings("error::shardinit.ShardinitWarning"),
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
    pytest.mark.filterwarnings("ignore:TypedStorage is deprecated"),
]


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def made(build, **options):
    return st.materialize(st.deferred(build), 0, **options)


def edited(model, edit):
    with torch.no_grad():
        edit(model)
    return model


def by_init_fn(edit):
    model = st.deferred(layers)
    return model, {"init_fn": lambda module: module is model and edit(model)}


ROUTES = {
    "build": lambda edit: (st.deferred(lambda: edited(layers(), edit)), {}),
    "plain code": lambda edit: (edited(st.deferred(layers), edit), {}),
    "a second deferred": lambda edit: (st.deferred(edited, st.deferred(layers), edit), {}),
    "init_fn": by_init_fn,
}
each_route = pytest.mark.parametrize("route", ROUTES)


def assert_as_on_real_weights(edit, route):
    model, options = ROUTES[route](edit)
    assert_same_model(st.materialize(model, 0, **options), edited(made(layers), edit))


def assert_refused(edit, route, words):
    model, options = ROUTES[route](edit)
    with refused(model, words):
        st.materialize(model, 0, **options)


def in_a_thread(work, *args):
    thread = threading.Thread(target=work, args=args)
    thread.start()
    thread.join()


THREAD_WRITES = {
    "the parameter": lambda weight: in_a_thread(nn.init.zeros_, weight),
    "its data": lambda weight: in_a_thread(lambda: weight.data.zero_()),
    "data that was handed over": lambda weight: in_a_thread(torch.Tensor.zero_, weight.data),
    "a detached row": lambda weight: in_a_thread(lambda: weight.detach()[1].zero_()),
    "an update of its data": lambda weight: in_a_thread(lambda: weight.data.mul_(2)),
    "new data": lambda weight: in_a_thread(lambda: setattr(weight, "data", weight.data * 2)),
}


@each_route
@pytest.mark.parametrize("write", THREAD_WRITES)
def test_a_write_from_another_thread_is_right_or_refused(write, route):
    def edit(model):
        THREAD_WRITES[write](model[1].weight)

    model, options = ROUTES[route](edit)
    try:
        st.materialize(model, 0, **options)
    except ValueError as error:
        assert route != "plain code"
        # A new tensor that another thread has computed is one that was never recorded.
        cause = "not recorded" if (write, route) == ("new data", "build") else "thread"
        assert "'1.weight'" in str(error) and cause in str(error)
        assert all(weight.is_meta for weight in model.parameters())
    else:
        assert_same_model(model, edited(made(layers), edit))


def given_data_that_was_written(weight):
    weight.data = torch.ones_like(weight).mul_(2).add_(1)


EARLIER_WRITES = {
    "trunc_normal_": nn.init.trunc_normal_,
    "a foreach call": lambda weight: torch._foreach_mul_([weight], 2),
    "a kernel's fill": lambda weight: st.normal_(weight, key=0),
    "a draw with tensors": lambda weight: torch.normal(weight * 2, 1.0, out=weight),
    "new data": given_data_that_was_written,
}


@pytest.mark.parametrize("earlier", EARLIER_WRITES)
def test_a_recorded_write_does_not_hide_another_threads(earlier):
    def edit(model):
        EARLIER_WRITES[earlier](model[1].weight)
        in_a_thread(nn.init.zeros_, model[1].weight)
        model[1].weight.add_(1)

    assert_refused(edit, "build", r"'1\.weight' .*another thread")


@each_route
def test_a_write_to_old_data_is_not_taken_for_another_threads(route):
    def edit(model):
        old = model[1].weight.data
        model[1].weight.data = old * 2
        model[0].weight.copy_(old.fill_(1).mul_(3))

    assert_as_on_real_weights(edit, route)


def test_views_of_a_new_parameter_are_followed_once_they_hold_recorded_values():
    def edit(model):
        old = model[0].weight
        model[1].weight = nn.Parameter(torch.empty(4, 4, device=old.device))
        top, bottom = model[1].weight[:2], model[1].weight[2:]
        top.copy_(old[2:])
        bottom.copy_(old[:2])
        top.mul_(2)

    assert_as_on_real_weights(edit, "plain code")


@each_route
def test_a_read_from_another_thread_changes_nothing(route):
    assert_as_on_real_weights(lambda model: in_a_thread(lambda: model[1].weight.data.abs()), route)


@pytest.mark.parametrize("write", [nn.init.zeros_, nn.init.trunc_normal_])
def test_init_fns_write_to_a_shard_from_another_thread_is_refused(write):
    with fake_mesh(0, 2) as mesh:
        layer = fully_shard(st.deferred(nn.Linear, 4, 4), mesh=mesh)
        with refused(layer, "'weight' .*another thread"):
            st.materialize(layer, 0, init_fn=lambda m: in_a_thread(write, m.weight))


def eye_storage():
    return torch.from_numpy(torch.eye(4).numpy().copy()).untyped_storage()


STORAGE_WRITES = {
    "fill_": lambda w: w.untyped_storage().fill_(0),
    "copy_": lambda w: w.untyped_storage().copy_(eye_storage()),
    "a byte": lambda w: w.untyped_storage().__setitem__(3, 63),
    "some bytes": lambda w: w.untyped_storage().__setitem__(slice(4, 12), 0),
    "all bytes": lambda w: w.untyped_storage().__setitem__(slice(None), 0),
    "a typed fill_": lambda w: w.storage().fill_(1.5),
    "a typed copy_": lambda w: w.storage().copy_(eye_storage()),
    "a typed item": lambda w: w.storage().__setitem__(2, 1.5),
    "typed items": lambda w: w.storage().__setitem__(slice(2, 7), 1.5),
}


@each_route
@pytest.mark.parametrize("write", STORAGE_WRITES)
def test_a_write_to_a_storage_is_recorded(write, route):
    assert_as_on_real_weights(lambda model: STORAGE_WRITES[write](model[1].weight), route)


@pytest.mark.parametrize("getter", ["untyped_storage", "storage"])
def test_a_write_to_a_storage_that_build_has_kept_is_recorded(getter):
    def build():
        model = layers()
        kept.append(getattr(model[1].weight, getter)())
        return model

    kept, expected = [], made(layers)
    model = st.deferred(build)
    for storage in (kept[0], getattr(expected[1].weight, getter)()):
        storage[4:8] = 0
    assert_same_model(st.materialize(model, 0), expected)


ADDRESSES = {
    "a tensor's": lambda w: w.data_ptr(),
    "its data's": lambda w: w.data.data_ptr(),
    "a storage's": lambda w: w.untyped_storage().data_ptr(),
    "a typed storage's": lambda w: w.storage().data_ptr(),
}


@each_route
@pytest.mark.parametrize("address", ADDRESSES)
def test_addresses_tell_weights_apart_and_aliases_not(address, route):
    def halve_each_once(model):
        weights = [*model.parameters(), model[0].weight.detach()]
        for weight in {ADDRESSES[address](weight): weight for weight in weights}.values():
            weight.mul_(0.5)

    assert_as_on_real_weights(halve_each_once, route)


@each_route
def test_a_views_address_lies_in_its_storage(route):
    def check(model):
        weight = model[0].weight
        assert weight[1].data_ptr() - weight.untyped_storage().data_ptr() == 16

    assert_as_on_real_weights(check, route)


def test_an_unrecorded_meta_tensor_has_no_address_while_a_model_is_deferred():
    model, tensor = st.deferred(layers), torch.empty(4, device="meta")
    assert model[0].weight.data_ptr() != 0
    assert tensor.data_ptr() == tensor.untyped_storage().data_ptr() == 0


def under_autocast(compute):
    def edit(model):
        with torch.autocast("cpu", torch.bfloat16):
            model[0].weight = nn.Parameter(compute(model[0].weight, model[1].weight))

    return edit


PRODUCTS = {
    "@": lambda a, b: a @ b,
    "mm": torch.mm,
    "bmm": lambda a, b: torch.bmm(a[None], b[None])[0],
    "addmm": lambda a, b: torch.addmm(a, a, b),
    "linear": lambda a, b: nn.functional.linear(a, b, b[0]),
    "a sum with a product": lambda a, b: a + a @ b,
    "float64": lambda a, b: a.double() @ b.double(),
    "no product": lambda a, b: a * 2 + b,
}


@each_route
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_under_autocast_has_the_eager_dtype_and_values(product, route):
    assert_as_on_real_weights(under_autocast(PRODUCTS[product]), route)


OTHER_AUTOCAST_STEPS = {
    "einsum": lambda a, b: torch.einsum("ij,jk->ik", a, b),
    "a convolution": lambda a, b: nn.functional.conv1d(a, b[..., None]),
    "baddbmm": lambda a, b: torch.baddbmm(a[None], a[None], b[None])[0],
    "a widened step": lambda a, b: torch.cdist(a.bfloat16(), b.bfloat16()),
}


@each_route
@pytest.mark.parametrize("step", OTHER_AUTOCAST_STEPS)
def test_another_step_under_autocast_is_refused(step, route):
    edit = under_autocast(OTHER_AUTOCAST_STEPS[step])
    assert_refused(edit, route, r"'0\.weight' was computed under torch\.autocast.*outside")


@each_route
def test_that_step_works_outside_autocast_with_cast_operands(route):
    def edit(model):
        operands = (layer.weight.bfloat16() for layer in model)
        model[0].weight = nn.Parameter(OTHER_AUTOCAST_STEPS["einsum"](*operands))

    assert_as_on_real_weights(edit, route)


@pytest.mark.parametrize("route", ["plain code", "init_fn"])
@pytest.mark.parametrize("step", ["@", "einsum"])
def test_autocast_on_a_dtensor_is_right_or_refused(step, route):
    def edit(model):
        weight, other = (layer.weight for layer in model)
        if isinstance(weight, DTensor):  # With this operand a rank needs no other's rows.
            other = DTensor.from_local(other.detach(), weight.device_mesh, run_check=False)
        with torch.autocast("cpu", torch.bfloat16):
            weight.copy_((PRODUCTS | OTHER_AUTOCAST_STEPS)[step](weight, other))

    expected = edited(made(layers), edit)[0].weight[2:]
    with fake_mesh(1, 2) as mesh:
        model = st.deferred(layers)
        fully_shard(model[0], mesh=mesh)
        init_fn = (lambda module: module is model and edit(model)) if route == "init_fn" else None
        if init_fn is None:
            edited(model, edit)
        try:
            st.materialize(model, 0, init_fn=init_fn)
        except ValueError as error:
            assert "'0.weight' was computed under torch.autocast" in str(error)
            assert model[0].weight.is_meta
        else:
            assert_same_bits(model[0].weight.to_local(), expected)


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("view", [torch.conj, lambda a: a.conj().imag, lambda a: a.conj()[1:]])
def test_a_buffer_and_its_conjugate_have_the_eager_values(view, names):
    def build():
        phases = torch.complex(torch.arange(4.0), torch.arange(1.0, 5))
        buffers = {"a": phases, "b": view(phases)}
        return Holder(**{name: nn.Buffer(buffers[name]) for name in names})

    model, eager = made(build), build()
    assert (model.a.tolist(), model.b.tolist()) == (eager.a.tolist(), eager.b.tolist())


def test_the_conjugate_of_a_random_buffer_is_its_conjugate():
    def build():
        phases = torch.complex(torch.randn(4), torch.randn(4))
        return Holder(a=nn.Buffer(phases), b=nn.Buffer(phases.conj()))

    model = made(build)
    assert model.b.tolist() == [number.conjugate() for number in model.a.tolist()]


def multi_grad_hook(calls, mode):
    def edit(model):
        with torch.enable_grad():
            weights = [layer.weight for layer in model]
            torch.autograd.graph.register_multi_grad_hook(weights, calls.append, mode=mode)

    return edit


@pytest.mark.parametrize("route", ["build", "plain code", "a second deferred"])
def test_a_hook_for_all_of_several_gradients_is_refused_and_works_afterwards(route):
    hook = multi_grad_hook(calls := [], "all")
    assert_refused(hook, route, r"'0\.weight' has a hook from register_multi_grad_hook.*afterwards")
    edited(made(layers), hook)(torch.ones(4)).sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize("route", ["build", "plain code", "a second deferred"])
def test_a_hook_for_any_of_several_gradients_fires(route):
    model, _ = ROUTES[route](multi_grad_hook(calls := [], "any"))
    st.materialize(model, 0)(torch.ones(4)).sum().backward()
    assert len(calls) == 1


@each_route
def test_sparse_follows_the_key_or_is_refused(route):
    def weight_with(seed):
        torch.manual_seed(seed)
        model, options = ROUTES[route](lambda model: nn.init.sparse_(model[0].weight, 0.5))
        return st.materialize(model, 0, **options)[0].weight

    try:
        assert_same_bits(weight_with(0), weight_with(1))
    except ValueError as error:
        assert route == "plain code" and "'0.weight'" in str(error) and "deferred" in str(error)
