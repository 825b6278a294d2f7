"""An internal that has moved in torch, torchvision or Pillow costs only speed, and one warning."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


def _cases(names_by_scope):
    return [(scope, name) for scope, names in names_by_scope.items() for name in names.split()]


# By the package within which each is renamed. Those of torchvision.io are deprecated, and are removed.
WARNED_OF = _cases(
    {
        "torch": """_DisableAutocast _DisableFuncTorch _DisableTorchDispatch DisableTorchFunctionSubclass
            _VariableFunctions _are_functorch_transforms_active _builtins _cdata _current_level
            _disable_dynamo _dispatch_has_kernel_for_dispatch_key _functorch _is_tracing
            _len_torch_dispatch_stack _len_torch_function_stack _make_subclass _make_wrapper_subclass
            _new_shared _new_shared_fd_cpu _qualified_op_name _register_builtin _select_conv_backend
            is_functorch_wrapped_tensor fd_id shared_cache _create_function_from_trace
            _create_function_from_trace_with_dict _create_graph_by_tracing _create_method_from_trace
            _create_method_from_trace_with_dict""",
        "torch.nn": """_backward_hooks _backward_pre_hooks _call_impl _compiled_call_impl _forward_hooks
            _forward_pre_hooks _wrapped_call_impl""",
        "torch.utils.data": """_BaseDataLoaderIter _IterableDatasetFetcher _MapDatasetFetcher
            _MultiProcessingDataLoaderIter _collate_fn _get_data _in_order _iterator _next_data _next_index
            _num_workers _pin_memory _prefetch_factor _process_data _rcvd_idx _send_idx _task_info
            _try_get_data _utils collate default_collate_fn_map fetch""",
        "torchvision": """_KERNEL_REGISTRY _augmentation_space _compute_affine_output_size
            _compute_resized_output_size _functional_pil _functional_tensor _get_inverse_affine_matrix
            _get_gaussian_kernel2d _get_perspective_coeffs""",
        "torchvision.transforms.v2": "_misc _utils",
        "torchvision.io": """ImageReadMode decode_jpeg encode_jpeg write_file write_jpeg
            ImageReadMode,decode_image,decode_jpeg,encode_jpeg,read_file,read_image,write_file,write_jpeg""",
        "torch.ops.image": "decode_image,decode_jpeg,decode_png",
        "torch.ops.torchvision": """_roi_align_backward
            _deform_conv2d_backward,_ps_roi_align_backward,_ps_roi_pool_backward,_roi_pool_backward""",
        "PIL.PngImagePlugin": "_PngImageFile__idat",
        "PIL.WebPImagePlugin": "_WebPImageFile__loaded _decoder",
        "PIL": """_border _exclusive_fp _im _new _open applist core decoderconfig decodermaxblock filterargs
            fp map_buffer new_block tile""",
    }
)
# The package does without these, in the releases that lack them too.
OPTIONAL = _cases(
    {
        "torch": """_destroy _is_in_bad_fork _set_throw_on_mutable_data_ptr
            _swap_tensor_impl _use_count""",
        "torchvision": "_image_backend _loader _video_opt",
        "PIL": "get_alignment",
    }
)
IN_SOME_RELEASES = """_destroy _im _in_order _set_throw_on_mutable_data_ptr
    _swap_tensor_impl _use_count _video_opt new_block"""
NOT_MOVED = {
    "moved in test/cache": "_PngImageFile__idat _WebPImageFile__loaded",
    "Python's own": "_asdict _at_fork_reinit _config _fields _getframe _inheriting _make _replace",
    "symbols of other libraries": "_ZdaPv",
    "supplied by the package": "_check_av_available _swiglu_group_backward",
    "the package's own C module": "_core",
    "only watched for a script's wrapper": "_open",
    "imported only so that their libraries load first": "_imaging _webp",
    "only the bench command imports it": "_pytree",
    "the name of a core operator": "_to_copy",
    "only looked for in sys.modules": "_dynamo",
    "the start of the global hooks' names, which end as a module's own do": "_global",
    "the end of the operators' names above": "_backward",
    "renaming them would rename Pillow's public functions too": "new",
    "moved in test/sources/test_decoders.py": "_decode_jpeg _decode_png _image_decoders",
    "torch_npu's, and patched only if it is there": "_npu_restart_device",
    "torch is nothing without it, and each name in it is moved": "_C",
    "only the package's own operators use it, which have no stock code": "_AutoDispatchBelowAutograd",
}


def _is_private(name):
    return bool(re.match(r"_[A-Za-z]", name))


def _dotted_names(tree):
    """Each as a list of its parts. Strings count, since `getattr` and the patch table take them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = re.search(r"[\w.]*$", ast.unparse(node.value)).group()
            yield [*owner.split("."), node.attr]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            yield ["", *str(node.value).split(".")]
        elif isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".split(".") for alias in node.names)


def _foreign_private_names(sources):
    """Private names that the sources use and do not define, and whatever they take from a C module."""
    trees = [ast.parse(source) for source in sources]
    own, used = set(), set()
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                own.update(getattr(member, "name", None) for member in node.body)
                own.update(
                    n.id for n in ast.walk(node) if isinstance(n, ast.Name) and n.ctx.__class__ is ast.Store
                )
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                own.add(node.attr)
        for parts in _dotted_names(tree):
            for owner, name in zip(parts, parts[1:]):
                in_c_module = owner in ("_C", "_functorch", "reductions") or parts[-3:] == [
                    "Image",
                    "core",
                    name,
                ]
                if _is_private(name) or (in_c_module and name):
                    used.add(name)
    return {name for name in used - own if not name.startswith("_torchvision_npu")}


def test_every_private_name_in_the_source_is_moved_here():
    # The checkers in `testing` are imported only on request, and have no stock code to fall back on.
    files = [path for path in (ROOT / "torchvision_npu").rglob("*.py") if path.parent.name != "testing"]
    moved = {name for _, names in (*WARNED_OF, *OPTIONAL) for name in names.split(",")}
    covered = moved | set(" ".join(NOT_MOVED.values()).split())
    assert _foreign_private_names(path.read_text() for path in files) - covered == set()


def test_the_scan_finds_each_way_to_use_a_name():
    source = (
        "from torch._a import _b; x._c = getattr(x, '_d'); f'{y}._e.f'; torch._C.g; Image.core.h; self._own"
    )
    assert _foreign_private_names([source]) == {"_a", "_b", "_c", "_d", "_e", "_C", "g", "h"}


@pytest.fixture(scope="module")
def after_moving():
    command = [sys.executable, Path(__file__).with_name("moving.py")]
    environment = {**os.environ, "TORCHVISION_NPU_ENGINE": "host", "TORCHVISION_NPU_ENABLE": ""}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as server:

        def ask(scope, name):
            print(json.dumps([scope, name]), file=server.stdin, flush=True)
            answer = json.loads(server.stdout.readline())
            if "error" in answer:
                pytest.fail(answer["error"], pytrace=False)
            if "is_absent" in answer:
                assert name in IN_SOME_RELEASES.split()
                pytest.skip("this release lacks it")
            assert not answer["differing"]
            assert all(all(applied) or not any(applied) for applied in answer["groups"])
            return answer

        yield ask


def test_with_nothing_moved_all_applies(after_moving):
    answer = after_moving("", "")
    assert answer["decoded"] > 25 and all(map(all, answer["groups"])) and not answer["warnings"]


@pytest.mark.parametrize(("scope", "name"), WARNED_OF)
def test_one_warning_names_what_has_moved(after_moving, scope, name):
    (warning,) = after_moving(scope, name)["warnings"]
    names = name.replace(",", "|")
    assert re.search(rf"could not find .*\b({names})\b", warning)


@pytest.mark.parametrize(("scope", "name"), OPTIONAL)
def test_an_optional_name_is_not_missed(after_moving, scope, name):
    answer = after_moving(scope, name)
    assert answer["decoded"] > 25 and not answer["warnings"]
