"""The guides' functions, as they stand there, against their definitions in float64."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, sample_oracle, support
from tests.pages import recipes_of


def log_softmax(z):
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def exact_log_probs(logits, temperature=1.0):
    return log_softmax(np.float64(logits.x) @ np.float64(logits.head).T / temperature)


def kl(t, s):
    return (t * np.log(t / s)).sum(-1)


def normalized(p):
    return p / p.sum(-1, keepdims=True)


class RecipesTestCase(support.TestCase):
    def setUp(self):
        super().setUp()
        self.model = jaxlp.Logits(self.normal((4, 6, 3)), self.normal((50, 3)))
        self.frozen = jaxlp.Logits(self.normal((4, 6, 5)), self.normal((50, 5)))
        self.ids = self.integers((4, 6), 50)
        self.mask = np.arange(6) < np.array([[6], [3], [5], [2]])
        self.advantages = np.float32([[0.5], [-1], [-1], [1.5]])

    def run_recipe(self, page, name, *arguments, static=()):
        with jax.numpy_rank_promotion("allow"):
            return jax.jit(recipes_of(page)[name], static_argnums=static)(*arguments)

    def padded(self):
        """Logits whose padding tokens hold NaN, and labels whose padding is -1."""
        hidden = np.where(self.mask[..., None], self.model.x, np.nan)
        return jaxlp.Logits(hidden, self.model.head), np.where(self.mask, self.ids, -1)


class DefinitionsTest(RecipesTestCase):
    def exact_values(self, logits):
        return np.take_along_axis(exact_log_probs(logits), self.ids[..., None], -1)[..., 0]

    def test_dpo(self):
        ratios = self.exact_values(self.model) - self.exact_values(self.frozen)
        chosen, rejected = np.split(ratios.sum(-1, where=self.mask), 2)
        actual = self.run_recipe("rl", "dpo", self.model, self.frozen, self.ids, self.mask)
        self.assert_close(actual, np.log1p(np.exp(0.1 * (rejected - chosen))).mean())

    def test_policy_gradient(self):
        padded = np.where(self.mask, self.ids, -1)
        batch = padded, self.mask, self.advantages
        actual = self.run_recipe("rl", "policy_gradient", self.model, *batch)
        expected = -(self.advantages * self.exact_values(self.model))[self.mask].mean()
        self.assert_close(actual, expected)

    def test_grpo(self):
        values, log_p = self.exact_values(self.model), exact_log_probs(self.model)
        old = np.float32(values + self.normal((4, 6), scale=0.4))  # Many ratios are clipped.
        reference = np.float32(values + self.normal((4, 6)))
        ratios, gaps = np.exp(values - old), reference - values
        clipped = np.where(self.advantages > 0, ratios.clip(None, 1.2), ratios.clip(0.8, None))
        entropies = -(np.exp(log_p) * log_p).sum(-1)
        gains = self.advantages * clipped + 0.01 * entropies - 0.04 * (np.exp(gaps) - gaps - 1)
        batch = self.ids, self.mask, self.advantages, old, reference
        actual = self.run_recipe("rl", "grpo", self.model, *batch)
        self.assert_close(actual, -gains[self.mask].mean())

    def test_live_teacher(self):
        t, s = (np.exp(exact_log_probs(side, 2.0)) for side in (self.frozen, self.model))
        actual = self.run_recipe("distillation", "distill", self.model, self.frozen, self.mask)
        self.assert_close(actual, 4 * kl(t, s)[self.mask].mean())

    def test_top_k_teachers(self):
        best = np.argsort(-exact_log_probs(self.frozen))[..., :8]
        student, teacher = (
            np.float32(np.take_along_axis(exact_log_probs(side), best, -1))
            for side in (self.model, self.frozen)
        )
        s, t = (np.exp(np.float64(side))[self.mask] for side in (student, teacher))
        definitions = {
            "bucketed": kl(np.c_[t, 1 - t.sum(-1)], np.c_[s, 1 - s.sum(-1)]),
            "both_renormalized": kl(normalized(t), normalized(s)),
            "truncated": kl(t, s),
            "teacher_renormalized": kl(normalized(t), s),
        }
        for name, losses in definitions.items():
            actual = self.run_recipe("distillation", name, student, teacher, self.mask)
            self.assert_close(actual, losses.mean())

    def test_top_k_teacher_with_masked_classes(self):
        teacher_top, ids = jaxlp.top_k(np.float32([[0, 0, -np.inf, -np.inf]]), 3)
        student_top = jaxlp.log_probs(np.zeros((1, 4), np.float32), ids).values
        for name in ("truncated", "teacher_renormalized"):
            step = jax.value_and_grad(recipes_of("distillation")[name])
            value, gradient = step(student_top, teacher_top, np.array([True]))
            self.assert_close(value, np.log(2))
            self.assert_close(gradient, [[-0.5, -0.5, 0]])

    @parameterized.parameters((0, 1.0), (1, 0.0))
    def test_accuracy_leaves_out_padding(self, label, expected):
        batch = np.float32(3 * [[2, 0]]), np.array([label, -1, -1]), np.float32([1, 0, 0])
        *_, accuracy = self.run_recipe("language_models", "metrics", *batch)
        self.assert_same(accuracy, expected)

    def test_multi_token_prediction(self):
        logits = jaxlp.Logits(self.model.x.reshape(2, 2, 6, 3), self.model.head)
        mask, losses = self.mask.reshape(2, 2, 6), -self.exact_values(self.model).reshape(2, 2, 6)
        batch = np.where(mask, self.ids.reshape(2, 2, 6), -1), mask, np.float32([1, 0.3])
        actual = self.run_recipe("language_models", "multi_token", logits, *batch)
        self.assert_close(actual, losses.mean((1, 2), where=mask) @ [1, 0.3])

    def test_retrieval_and_recall(self):
        queries, items, log_q = self.normal((6, 3)), self.normal((20, 3)), self.normal(20)
        clicked = np.array([7, 2, 7, 11, 2, 7])
        scores = np.float64(queries) @ np.float64(items).T
        odds = np.exp(scores / 0.5 - log_q)
        shares = odds[range(6), clicked] / odds[:, [2, 7, 11]].sum(-1)
        actual = self.run_recipe("recommenders", "retrieval", queries, items, clicked, log_q)
        self.assert_close(actual, -np.log(shares).mean())

        ranked = np.argsort(-scores)[range(6), [0, 2, 4, 5, 6, 19]]  # Half are among the best 5.
        actual = self.run_recipe("recommenders", "recall", queries, items, ranked, 5, static=3)
        self.assert_close(actual, 0.5)

    def test_negatives_with_padding_and_the_clicked_item(self):
        queries, items, clicked = self.normal((2, 3)), self.normal((9, 3)), np.array([4, 0])
        negatives = np.array([[4, 2, 2, -1], [-1, -1, -1, -1]])
        actual = self.run_recipe(
            "recommenders", "against_negatives", queries, items, clicked, negatives
        )
        scores = np.float64(items[[4, 2, 2]]) @ queries[0]
        self.assert_close(actual, -log_softmax(scores)[0] / 2)

    def test_one_clip_for_dense_parameters_and_tables(self):
        tables = jaxlp.TableSet({"t": (2, 1)}, {"t": ("t", None)}, optimizer=jaxlp.optim.sgd(1))
        batch, gradients = {"t": np.array([1, 1, -1])}, {"t": np.float32([[1], [2], [np.nan]])}
        arguments = tables, batch, {"w": np.float32([4])}, gradients
        recipes = recipes_of("sequences")
        dense, sparse = recipes["clipped"](*arguments, limit=2.5)
        self.assert_close(dense["w"], [2])
        self.assert_close(sparse["t"][:2], [[0.5], [1]])
        self.assert_same(recipes["clipped"](*arguments, limit=6)[0]["w"], [4])

    def test_next_item_with_padding_and_a_target_among_the_negatives(self):
        batch = {"history": [[3, 4, -1]], "target": [[4, 2, -1]], "negatives": [2, 7]}
        batch = {name: np.array(ids) for name, ids in batch.items()}
        items = self.normal((9, 3))
        rows = {name: np.float32(oracle.embedding(items, ids, -1)) for name, ids in batch.items()}
        arguments = jnp.tanh, rows, batch
        actual = self.run_recipe("sequences", "next_item_loss", *arguments, static=0)
        scores = np.tanh(np.float64(items[[3, 4]])) @ items.T
        first, second = log_softmax(scores[0, [4, 2, 7]]), log_softmax(scores[1, [2, 7]])
        self.assert_close(actual, -(first[0] + second[0]) / 2)

    def test_ngram_ids(self):
        tokens = np.array([[5, 6, 7, 5, 6, 8, 5, -1], [-1, 6, 5, 5, 6, 7, 7, 7]])
        ids = np.asarray(self.run_recipe("sequences", "ngram_ids", tokens, 2, 1000, static=(1, 2)))
        is_whole = np.array([[0, 1, 1, 1, 1, 1, 1, 0], [0, 0, 1, 1, 1, 1, 1, 1]], bool)
        self.assert_same(ids[~is_whole], np.full((4, 4), -1))
        self.assert_same(ids[is_whole] // 250, np.tile(np.arange(4), (12, 1)))
        pairs = np.stack([np.roll(tokens, 1, 1), tokens], -1)[is_whole]
        self.assert_same(*((x[:, None] == x[None]).all(-1) for x in (ids[is_whole], pairs)))

    def test_unseen_items_with_ties_and_too_few_left(self):
        items, seen = np.float32([[3], [1], [3], [2]]), np.array([[-1, -1, -1], [0, 3, 0]])
        actual = self.run_recipe(
            "recommenders", "unseen", np.ones((2, 1)), items, seen, 3, static=3
        )
        self.assert_same(actual, [[0, 2, 3], [2, 1, -1]])

    def test_grammar(self):
        states, head = self.normal((70, 3)), self.normal((70, 3))
        may_follow = np.arange(70) % 3 == np.arange(3)[:, None]
        transitions = np.tile(np.int32([[1], [2], [0]]), 70)
        inputs = jax.random.key(0), states, head, sample_oracle.packed(may_follow), transitions
        ids = self.run_recipe("generating", "generate", *inputs, 30, static=5)
        self.assert_same(ids % 3, np.tile(np.arange(3), (2, 10)))
        self.assertGreater(len(np.unique(ids)), 15)

    def test_replay(self):
        logits, _ = self.padded()
        options = {"temperature": 0.7, "top_p": 0.8, "max_kept": 12, "mask": self.mask}
        drawn = jaxlp.sample(jax.random.key(0), logits, **options)
        actual = self.run_recipe("generating", "replay", logits, drawn, 0.7, self.mask)
        p = np.exp(exact_log_probs(self.model, 0.7))
        among = np.take_along_axis(p, np.asarray(drawn.kept), -1).sum(-1, where=drawn.kept >= 0)
        own = np.take_along_axis(p, np.asarray(drawn.ids)[..., None], -1)[..., 0]
        self.assert_close(actual, np.log(np.divide(own, among, np.ones_like(own), where=self.mask)))

    def test_accepted_tokens_have_the_targets_distribution(self):
        target, draft = self.normal((3, 4)), self.normal((2, 4))
        target[0, 0] = draft[0, 1] = -np.inf
        accept, runs = recipes_of("generating")["accept"], 4000

        def first_token(key):
            draft_key, key = jax.random.split(key)
            drafted = jaxlp.sample(draft_key, draft).ids
            count, following = accept(key, jaxlp.Logits(draft), jaxlp.Logits(target), drafted)
            return jnp.where(count > 0, drafted[0], following)

        ids = jax.jit(jax.vmap(first_token))(jax.random.split(jax.random.key(0), runs))
        shares = np.bincount(ids, minlength=4) / runs
        self.assertEqual(shares[0], 0)
        # One standard error is at most 0.008.
        np.testing.assert_allclose(shares, oracle.Softmax(target[0]).p, atol=0.03)

    def test_gauss_newton_step(self):
        hidden, head, labels = self.model.x[0], self.model.head, self.ids[0]
        units = np.eye(head.size).reshape(-1, *head.shape)
        point = hidden, head, 0
        fisher = [oracle.linear_fisher_product(point, (0 * hidden, e, 0))[1].ravel() for e in units]
        _, gradient, _ = oracle.LinearCrossEntropy(*point, labels).gradients()
        step = np.linalg.solve(np.array(fisher) + 0.5 * np.eye(head.size), gradient.ravel())
        arguments = (lambda head: jaxlp.Logits(hidden, head)), head, labels, 0.5
        actual = self.run_recipe("forward_mode", "gauss_newton_step", *arguments, static=0)
        # Conjugate gradients stop at a relative residual of 1e-5.
        np.testing.assert_allclose((head - actual).ravel(), step, atol=1e-4 * abs(step).max())

    def test_tunix(self):
        def model(*_, skip_lm_head):
            return self.model.x, None

        model.config = types.SimpleNamespace(use_tied_embedding=False)
        model.lm_head = types.SimpleNamespace(w=self.model.head.T)
        recipes, log_p = recipes_of("migrating"), exact_log_probs(self.model)
        following = np.take_along_axis(log_p[:, :-1], self.ids[:, 1:, None], -1)[..., 0]
        loss = recipes["loss_fn"](model, self.ids, self.mask, None, None)
        self.assert_close(loss, -following[self.mask[:, 1:]].mean())
        values = recipes["chunked_logps"](model, self.model.x, self.ids, 0.0, 2, False)
        self.assert_close(values, self.exact_values(self.model))
        ids, values = recipes["sample_top_p"](self.model, jax.random.key(0), 1.0, 0.9, 1, True)
        self.assert_same(ids, log_p[:, -1].argmax(-1))
        self.assert_close(values, log_p[:, -1].max(-1))

    def test_focal_loss(self):
        nll = -self.exact_values(self.model)[self.mask]
        actual = self.run_recipe("own_loss", "focal", *self.padded(), self.mask)
        self.assert_close(actual, ((1 - np.exp(-nll)) ** 2 * nll).mean())

    def test_siglip(self):
        images, texts = self.normal((2, 6, 3))

        def exact(log_scale):
            scores = np.exp(log_scale) * np.float64(images) @ np.float64(texts).T - 2
            return np.log1p(np.exp((1 - 2 * np.eye(6)) * scores)).sum() / 6

        step = jax.value_and_grad(recipes_of("own_loss")["siglip"], 2)
        value, slope = jax.jit(step)(images, texts, 0.5, -2.0)
        self.assert_close(value, exact(0.5))
        self.assert_close(slope, oracle.directional(exact, 0.5, 1))

    def test_total_variation(self):
        s, t = (np.exp(exact_log_probs(side)) for side in (self.model, self.frozen))
        student, _ = self.padded()
        actual = self.run_recipe("own_loss", "total_variation", student, self.frozen, self.mask)
        self.assert_close(actual, abs(s - t)[self.mask].sum(-1).mean() / 2)

    def test_cross_entropy_plus_kl(self):
        s, t = (np.exp(exact_log_probs(side)) for side in (self.model, self.frozen))
        student, labels = self.padded()
        batch = student, self.frozen, labels, self.mask
        actual, terms = self.run_recipe("own_loss", "distill", *batch)
        self.assert_close(actual, (kl(t, s) - self.exact_values(self.model))[self.mask].mean() / 2)
        self.assert_close(terms["kl"], kl(t, s) * self.mask)

    def test_rank_with_ties_and_masked_classes(self):
        logits = jaxlp.Logits(np.float32(4 * [[3, 1, 3, -np.inf, 9]]), num_classes=4)
        labels = np.array([0, 1, 3, -1])
        self.assert_same(
            self.run_recipe("own_loss", "rank", logits, labels, labels >= 0), [2, 3, 4, 0]
        )


class PaddingTest(RecipesTestCase):
    """A batch with padding gives the loss and the head's gradient of its real tokens alone.

    The padding holds NaN and -1, and the mask is not bool. Every class ties with another.
    """

    def check(self, loss, *others):
        """`loss` takes a model, a teacher, ids and a mask, and `others` have a value a token."""

        def of_head(head, x, teacher, *rest):
            tied = np.tile(self.frozen.head[:25], (2, 1))
            return loss(jaxlp.Logits(x, head), jaxlp.Logits(teacher, tied), *rest)

        arrays = self.model.x, self.frozen.x, self.ids, np.float32(self.mask), *others
        padded = [array.copy() for array in arrays]
        fillers = np.nan, np.nan, -1, 0, *len(others) * [np.nan]
        for array, filler in zip(padded, fillers, strict=True):
            array[~self.mask] = filler
        step = functools.partial(
            jax.jit(jax.value_and_grad(of_head)), np.tile(self.model.head[:25], (2, 1))
        )
        with jax.numpy_rank_promotion("allow"):
            found, expected = step(*padded), step(*(array[self.mask][None] for array in arrays))
        for ours, theirs in zip(found, expected, strict=True):
            self.assertTrue(np.isfinite(theirs).all())
            self.assert_close(np.ravel(ours), np.ravel(theirs))

    def test_policy_gradient(self):
        recipe = recipes_of("rl")["policy_gradient"]
        self.check(lambda model, _, *rest: recipe(model, *rest), self.normal((4, 6), mean=1))

    def test_grpo(self):
        recipe = recipes_of("rl")["grpo"]
        advantages, old, reference = self.normal((3, 4, 6)) + np.float32([1, -4, -4])[:, None, None]
        self.check(lambda model, _, *rest: recipe(model, *rest), advantages, old, reference)

    def test_dpo(self):
        """It pairs whole sequences, so the padding cannot be cut out."""
        step = jax.jit(jax.value_and_grad(recipes_of("rl")["dpo"]))
        model, ids = self.padded()
        found = step(model, self.frozen, ids, np.float32(self.mask))
        jax.tree.map(self.assert_same, found, step(self.model, self.frozen, self.ids, self.mask))

    @parameterized.parameters("bucketed", "both_renormalized", "truncated", "teacher_renormalized")
    def test_top_k_teacher(self, name):
        def loss(student, teacher, _, mask):
            teacher_top, ids = jaxlp.top_k(teacher, 7)
            student_top = jaxlp.log_probs(student, ids, mask=mask).values
            return recipes_of("distillation")[name](student_top, teacher_top, mask)

        self.check(loss)

    @parameterized.parameters(("distillation", "distill"), ("own_loss", "total_variation"))
    def test_two_models(self, page, name):
        self.check(lambda student, teacher, _, mask: recipes_of(page)[name](student, teacher, mask))

    def test_metrics(self):
        recipe = recipes_of("language_models")["metrics"]
        self.check(lambda model, _, *rest: sum(recipe(model, *rest)))

    @parameterized.parameters("retrieval", "against_negatives", "recall")
    def test_queries(self, name):
        negatives, log_q = self.integers(5, 50), self.normal(50)

        def loss(model, _, clicked, _mask):
            last = {
                "retrieval": log_q,
                "against_negatives": np.tile(negatives, (clicked.size, 1)),
                "recall": 25,
            }[name]
            queries = model.x.reshape(clicked.size, -1)
            return recipes_of("recommenders")[name](queries, model.head, clicked.ravel(), last)

        self.check(loss)

    def test_gauss_newton_step(self):
        def stepped(x, labels):
            arguments = functools.partial(jaxlp.Logits, x), self.model.head, labels, 0.5
            return self.run_recipe("forward_mode", "gauss_newton_step", *arguments, static=0)

        found = stepped(self.padded()[0].x, np.where(self.mask, self.ids, -100))
        expected = stepped(self.model.x[self.mask], self.ids[self.mask])
        np.testing.assert_allclose(found, expected, atol=1e-4)


if __name__ == "__main__":
    absltest.main()
