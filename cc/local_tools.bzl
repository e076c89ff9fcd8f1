"""Finds the headers of the Python on PATH, its jaxlib and pybind11, and nvcc if there is one."""

_ASK = """
import sysconfig, jaxlib.version, pybind11
print(sysconfig.get_path("include"), pybind11.get_include(), jaxlib.__path__[0] + "/include",
      jaxlib.version.__version__, sep="\\n")
"""

# In CMake's notation, where "-real" means machine code without PTX. The PTX is the oldest, so that
# the driver can compile it for any other card from Turing on.
_ARCHITECTURES = "75;80-real;90-real;100-real;120-real"

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "python",
    hdrs = glob(["python/**", "pybind11/**", "jaxlib/xla/ffi/**"]),
    includes = ["python", "pybind11", "jaxlib"],
)

cc_library(
    name = "cuda_headers",
    hdrs = glob(["cuda/include/**"], allow_empty = True),
    includes = ["cuda/include"],
)

cc_library(
    name = "cuda_runtime",
    srcs = glob(["cuda/lib*/libcudart_static.a"], allow_empty = True)[:1],
    linkopts = ["-ldl", "-lrt", "-pthread"],
)
"""

def _local_tools(ctx):
    answer = ctx.execute(["python3", "-c", _ASK])
    if answer.return_code:
        fail("The python3 on PATH needs jaxlib and pybind11:\n" + answer.stderr)
    python, pybind11, jaxlib, version = answer.stdout.splitlines()
    for name, path in (("python", python), ("pybind11", pybind11), ("jaxlib", jaxlib)):
        ctx.symlink(path, name)
    nvcc = None if ctx.os.environ.get("JAXLP_CUDA") == "off" else ctx.which("nvcc")
    if nvcc:
        steps = ctx.execute([nvcc, "--dryrun", "-E", "-x", "cu", "/dev/null"]).stderr
        ctx.symlink(steps.split("#$ TOP=")[1].splitlines()[0], "cuda")
    ctx.file("BUILD", _BUILD)
    architectures = ctx.os.environ.get("CUDAARCHS") or _ARCHITECTURES
    found = {"JAXLIB_VERSION": version, "NVCC": str(nvcc or ""), "ARCHITECTURES": architectures.split(";")}
    ctx.file("found.bzl", "".join(["%s = %r\n" % item for item in found.items()]))

local_tools = repository_rule(_local_tools, environ = ["CUDAARCHS", "JAXLP_CUDA", "PATH"], local = True)
