"""The digest that dates a benchmark's figures."""

import pathlib
import shutil
import tempfile

from absl.testing import absltest

from bench import digest


class DigestTest(absltest.TestCase):
    def test_digest_sees_only_the_code_of_its_device(self):
        root = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        for folder in ("cc", "jaxlp"):
            compiled = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(digest.ROOT / folder, root / folder, ignore=compiled)

        def changed_by(file, addition):
            before = {device: digest.of_code(device, root) for device in ("cpu", "cuda")}
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            with (root / file).open("a") as source:
                source.write(addition)
            return [device for device in before if digest.of_code(device, root) != before[device]]

        self.assertEqual(changed_by("cc/base/portable.h", "\n  // A remark.\n/* And\none. */"), [])
        self.assertEqual(changed_by("cc/base/portable.h", "int x;"), ["cpu", "cuda"])
        self.assertEqual(changed_by("cc/cpu/simd.h", "int x;"), ["cpu"])
        self.assertEqual(changed_by("cc/cuda/pack.h", "int x;"), ["cuda"])
        self.assertEqual(changed_by("cc/heads/sampled/cpu.cc", "int x;"), ["cpu"])
        self.assertEqual(changed_by("cc/heads/sampled/cuda.cu", "int x;"), ["cuda"])
        self.assertEqual(changed_by("cc/emulator/simt.cc", "int x;"), [])

        chunks = "jaxlp/_core/chunk_size.py"
        self.assertEqual(changed_by(chunks, "\ndef size():\n    return 1\n"), ["cpu", "cuda"])
        self.assertEqual(changed_by(chunks, '    """A remark."""\n    # And one.\n'), [])
        self.assertEqual(changed_by("jaxlp/_loss/heads/route.py", "x = 1"), ["cpu", "cuda"])
        self.assertEqual(changed_by("jaxlp/_check/loss.py", "x = 1"), [])

    def test_digest_of_python_follows_its_meaning(self):
        def of(source):
            root = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
            (root / "jaxlp").mkdir()
            (root / "jaxlp" / "route.py").write_text(source)
            return digest.of_code("cpu", root)

        source = 'def f(x):\n    if x:\n        x = g(x, f"{x:>{2}}")\n    return 1\n'
        documented = source.replace("    if", '    """Why."""\n    if')
        self.assertEqual(of(documented), of(source))
        self.assertEqual(of(source.replace("g(", "g(  # Why.\n")), of(source))
        for change in [("1", "2"), ("1", "'1'"), ("    return", "        return"), (">", "<")]:
            self.assertNotEqual(of(source.replace(*change)), of(source), change)
        # Stored digests are read under every version of Python.
        self.assertEqual(of(source), "7212c6aa8ca75035")


if __name__ == "__main__":
    absltest.main()
