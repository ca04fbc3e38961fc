"""Build the native kernels. Without a compiler the install goes on, and torch does their work."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]
KERNELS = Extension(
    "triflow.native._kernels",
    sorted(glob("triflow/native/c/*.c")),
    depends=glob("triflow/native/c/*.h"),
    optional=True,
    py_limited_api=True,
)


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":  # it has no vector types, and clang-cl has
            self.compiler.initialize()
            self.compiler.cc = "clang-cl"
            extension.extra_compile_args = [f"/clang:{flag}" for flag in FLAGS]
        else:
            extension.extra_compile_args, extension.libraries = FLAGS, ["m"]
        super().build_extension(extension)


setup(ext_modules=[KERNELS], cmdclass={"build_ext": BuildKernels})
