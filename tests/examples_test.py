"""The examples, run as users run them."""

import functools
import importlib.util
import pathlib
import re
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from examples import classify, policy, text, training, transformer
from tests import support

KEY = jax.random.key(0)
SAMPLE = "Naïve cafés\nsay “hi” 世界.\n"


class TextTest(support.TestCase):
    def saved(self, data):
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "text.txt")
        path.write_bytes(data)
        return path

    @parameterized.product(mark=["", "\ufeff"], newline=["\n", "\r\n", "\r"])
    def test_reads_files_as_saved(self, mark, newline):
        data = (mark + SAMPLE.replace("\n", newline)).encode()
        self.assertEqual(text.read(self.saved(data)), SAMPLE)

    @parameterized.parameters(
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"caf\xe9!", "not UTF-8.*0xe9 in position 3.*Save it as UTF-8"),
        (SAMPLE.encode("utf-16"), "not UTF-8.*Save it as UTF-8"),
        ("No mark.".encode("utf-16-le"), "NUL characters.*Save it as UTF-8"),
        (b"A stray\0 NUL.", "NUL characters"),
    )
    def test_names_the_cause(self, data, message):
        self.assertRaisesRegex(SystemExit, message, text.read, self.saved(data))

    def test_missing_or_short_file(self):
        self.assertRaisesRegex(SystemExit, "No such file", text.read, pathlib.Path("no such file"))
        self.assertRaisesRegex(SystemExit, "has 3 tokens", text.batches, np.arange(3), 1, 3)


class TrainingTest(support.TestCase):
    optimized = True

    def test_demo(self):
        output = self.assert_succeeds(sys.executable, "-m", "examples.demo", "--steps", "40")
        losses, slopes = (
            re.findall(r"\d+\.\d+", re.search(f"{name}: .*", output)[0])
            for name in ("Loss", "derivative")
        )
        self.assertLess(float(losses[-1]), float(losses[0]) - 1)
        self.assertAlmostEqual(float(slopes[0]) / float(slopes[1]), 1, delta=0.01)
        self.assertLess(*map(float, re.findall(r"error ([\d.]+)%", output)))

    def test_demo_learns_from_a_table_of_bigrams(self):
        """Each word follows from the two before it, which attention is slow to learn."""
        words, following = [0, 1], self.integers((12, 12), 12)
        while len(words) < 20000:
            at_random = self.rng.random() < 0.1
            words.append(self.rng.integers(12) if at_random else following[*words[-2:]])
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory())) / "text.txt"
        path.write_text(" ".join(map(str, words)))
        arguments = str(path), "--steps", "20", "--bigrams", "4096"
        output = self.assert_succeeds(sys.executable, "-m", "examples.demo", *arguments)
        without, with_bigrams = map(float, re.findall(r"held-out loss ([\d.]+)", output))
        self.assertLess(with_bigrams, without - 0.2)

    def test_bf16_follows_the_f32_curve_of_plain_jax(self):
        ids, classes = text.encode(text.read(None), most=1000)
        params = transformer.init(classes, 16, 32, layers=1)
        ours, plain = (
            training.run(
                training.make_step(model.loss, 3e-3),
                params,
                text.batches(ids, 16, 16),
                200,
                quiet=True,
            )[1]
            for model in (transformer.Transformer(2), transformer.PlainTransformer(2, jnp.float32))
        )
        self.assertLess(ours[-1], ours[0] - 2)
        np.testing.assert_allclose(ours, plain, rtol=0.01)

    def test_classifier_reaches_the_f32_accuracy_in_bf16_and_int8(self):
        data = classify.load()
        wide = classify.held_out_accuracy(*classify.train(*data, jnp.float32, False, 10), *data)
        self.assertGreater(wide, 0.7)
        tables, heads = classify.train(*data, jnp.bfloat16, True, 10)
        served = {name: jaxlp.quantize(table, jnp.int8) for name, table in tables.items()}
        for each in (tables, served):
            # One standard error, on some 500 held-out docstrings, is 0.016.
            self.assertGreater(classify.held_out_accuracy(each, heads, *data), wide - 0.016)


needs_finetune_group = absltest.skipUnless(
    importlib.util.find_spec("tokenizers"), "needs the finetune group"
)


@needs_finetune_group
class PretrainedTest(support.TestCase):
    optimized = True

    @absltest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
    def test_loss_equals_that_of_transformers(self):
        import torch
        import transformers

        from examples import gpt2

        name, sample = "distilbert/distilgpt2", text.read(None)[:500]
        params, heads, encode = gpt2.load(name)
        ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(sample)])
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            ids, labels=ids
        ).loss
        ours = jax.jit(transformer.Transformer(heads, jnp.float32).loss)(
            params, encode(sample)[None]
        )
        self.assertAlmostEqual(float(ours), theirs.item(), delta=1e-4)

    def test_tokens_are_those_of_gpt2(self):
        from examples import gpt2

        encode = gpt2.load_encoder(gpt2.locate("distilbert/distilgpt2", "tokenizer.json"))
        self.assert_same(encode("The dog is a good"), [464, 3290, 318, 257, 922])


@needs_finetune_group
class ObjectivesTest(support.TestCase):
    """The plain steps that the examples time must compute what jaxlp's do."""

    def setUp(self):
        super().setUp()
        shapes = jax.eval_shape(lambda: transformer.init(11, 5, 4, layers=0))
        self.params, self.frozen = (
            {name: self.normal(array.shape) for name, array in shapes.items()} for _ in range(2)
        )
        self.ids = self.integers((2, 5), 11)
        self.model = transformer.Transformer(1, jnp.float32)

    def assert_equal_steps(self, ours, plain, batch, kernel):
        ours, plain = (jax.jit(jax.value_and_grad(each.loss)) for each in (ours, plain))
        lowered = ours.lower(self.params, batch)
        self.assertIn(kernel, support.kernels_in(lowered.as_text()))
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-5),
            lowered.compile()(self.params, batch),
            plain(self.params, batch),
        )

    def test_distillation(self):
        from examples import distill

        self.assert_equal_steps(
            distill.Distillation(self.model, self.model),
            distill.Distillation(self.model, self.model, distill.plain_divergence),
            distill.Batch(self.ids, self.frozen),
            "divergence_with_gradient",
        )

    def policies(self):
        plain = transformer.PlainTransformer(1, jnp.float32)
        return policy.Policy(self.model, 3), policy.PlainPolicy(plain, 3)

    def grpo_batch(self, reference):
        from examples import grpo

        completions = jax.jit(self.policies()[0].generate)(self.params, self.ids[:, :2], KEY)
        return grpo.Batch(completions, np.float32([1, -1]), reference)

    def test_grpo(self):
        from examples import grpo

        objectives = map(grpo.Grpo, self.policies())
        self.assert_equal_steps(*objectives, self.grpo_batch(self.frozen), "dot_rows")

    def test_replay_gives_what_the_cache_and_the_sampler_did(self):
        params = jax.tree.map(lambda x: 20 * x, transformer.init(90, 5, 4, layers=1))
        ours, plain = self.policies()
        for each in (ours, plain):
            completions = jax.jit(each.generate)(params, self.ids[:, :2], KEY)
            self.assertBetween((completions.kept >= 0).mean(), 0.01, 0.99)
            replayed, _ = jax.jit(ours.replay)(params, completions)
            np.testing.assert_allclose(replayed, completions.log_probs, atol=1e-4)

    def test_grpo_favours_the_better_completion(self):
        from examples import grpo

        ours, batch = self.policies()[0], self.grpo_batch(self.params)

        @jax.jit
        def rises(params):
            uphill = jax.grad(lambda p: -grpo.Grpo(ours).loss(p, batch))(params)
            replay = functools.partial(ours.replay, completions=batch.completions)
            _, (slopes, _) = jax.jvp(replay, (params,), (uphill,))
            return slopes.sum(1)

        self.assertGreater(*rises(self.params))

    def test_rewards_and_advantages(self):
        from examples import grpo

        self.assertEqual(grpo.reward("A cat, THE Cat and a mouse!"), 2)
        found = grpo.advantages(np.array([0, 4, 5, 5, 3, 1, 8, 9]))
        np.testing.assert_allclose(found, [-1, 1, 0, 0, 1, -1, -1, 1], atol=1e-5)


@needs_finetune_group
class RealModelsTest(support.TestCase):
    """These download their models."""

    def test_distill(self):
        # So few steps teach only the text that they see, so the held-out tenth repeats it.
        path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "text.txt")
        path.write_text("The old man walked down to the sea, and looked for his boat. " * 40)
        sizes = "--steps=3", "--batch=1", "--length=32", "--held-out-batches=2", "--repeats=1"
        output = self.assert_succeeds(sys.executable, "-m", "examples.distill", path, *sizes)
        before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
        self.assertLess(after, 0.9 * before)
        self.assertLen(re.findall("ms a step", output), 2)

    def test_grpo(self):
        sizes = "--steps=1", "--group=2", "--length=3", "--repeats=1"
        output = self.assert_succeeds(sys.executable, "-m", "examples.grpo", *sizes)
        reward, kept = map(float, re.findall("from first to last: (.*)", output))
        self.assertBetween(reward, 0.5, 3)
        self.assertBetween(kept, 5, 60)  # A uniform choice would keep 61 of the best 64.
        self.assertLen(re.findall("ms a batch", output), 2)
        self.assertLen(re.findall("ms a step", output), 2)

    def test_quantize(self):
        sizes = "--model=distilbert/distilgpt2", "--windows=2", "--length=64"
        output = self.assert_succeeds(sys.executable, "-m", "examples.quantize", *sizes)
        found = dict(re.findall(r"^(.*?) +[\d.]+ MiB, perplexity (.*),", output, re.MULTILINE))
        self.assertAlmostEqual(float(found["bf16"]) / float(found["f32"]), 1, delta=0.02)
        self.assertLess(float(found["int8"]), float(found["int4 in blocks of 32"]))

    def test_finetune(self):
        sizes = "--steps=3", "--batch=2", "--length=32", "--iterations=8"
        output = self.assert_succeeds(sys.executable, "-m", "examples.finetune", *sizes)
        *_, earlier, last = map(float, re.search("by iteration: (.*)", output)[1].split())
        self.assertAlmostEqual(earlier / last, 1, delta=0.1)
        self.assertLen(re.findall("ms a step", output), 2)


if __name__ == "__main__":
    absltest.main()
