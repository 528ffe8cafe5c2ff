import copy
import math

import pytest
import torch
from transformers import Trainer

import companion

POISON = 7  # a token that the rows do not otherwise use


def guarded(run):
    run.args.train_sampling_strategy = "sequential"
    trainer = run.trainer()
    trainer.add_callback(guard := companion.NanGuard(trainer))
    return trainer, guard


def same(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def test_a_sound_run_is_not_changed(new_run):
    plain = new_run("gpt2").trainer()
    plain.args.train_sampling_strategy = "sequential"
    plain.train()
    trainer, guard = guarded(new_run("gpt2"))
    trainer.train()
    assert same(plain.model, trainer.model) and "training_step" not in vars(trainer)
    assert guard.batch is None and guard.empty_batches == guard.skipped_steps == 0


class Spoils(torch.nn.Module):
    """Goes wrong on one token: going forward, or going back through a square root of zero."""

    def __init__(self, inner, seen, backward):
        super().__init__()
        self.inner, self.seen, self.backward = inner, seen, backward

    def forward(self, states):
        states = self.inner(states)
        if POISON not in self.seen[-1]:
            return states
        return states + (states * 0).sqrt() if self.backward else states * math.inf


@pytest.mark.parametrize(
    ("backward", "place"),
    [(False, r"output of model.layers.1.mlp,"), (True, r"reaches model.layers.1.mlp.inner")],
)
def test_it_stops_before_the_damage_and_names_the_place(new_run, backward, place):
    def poisoned(steps):
        run, seen = new_run(), []
        run.train_dataset[21]["input_ids"].insert(3, POISON)
        layer = run.model.model.layers[1]
        layer.mlp = Spoils(layer.mlp, seen, backward)
        run.model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.extend(ids))
        run.args = run.arguments(
            max_steps=steps, gradient_accumulation_steps=2, lr_scheduler_type="constant"
        )
        return guarded(run)

    unguarded, guard = poisoned(3)
    unguarded.remove_callback(guard)
    unguarded.train()
    assert any(weight.isnan().any() for weight in unguarded.model.parameters())

    (trainer, guard), (two_steps, _) = poisoned(3), poisoned(2)
    with pytest.raises(companion.CompanionError, match=rf"(?s)step 3.*{place}.* batch 2 of"):
        trainer.train()
    two_steps.train()
    assert same(trainer.model, two_steps.model) and POISON in guard.batch["input_ids"]
    assert all(weight.grad is None for weight in trainer.model.parameters())


def test_a_loss_of_the_users_own_is_watched_too(new_run):
    class Overflows(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + math.inf

    run = new_run()
    run.trainer_class = Overflows
    with pytest.raises(companion.CompanionError, match="appears in the loss function"):
        guarded(run)[0].train()


def test_a_weight_that_is_already_bad_is_named(new_run):
    run = new_run()
    run.model.lm_head.weight.data[33] = math.nan
    with pytest.raises(companion.CompanionError, match=r"Row 33 of lm_head\.weight"):
        guarded(run)[0].train()


def test_an_empty_batch_is_let_through(new_run):
    run = new_run()
    run.train_dataset = run.answers(limit=4)[:4] + run.answers()
    run.args.logging_nan_inf_filter = False
    trainer, guard = guarded(run)
    trainer.train()
    assert math.isnan(trainer.state.log_history[0]["loss"])
    assert guard.empty_batches == 1 and trainer.state.global_step == 2


def test_a_step_that_the_scaler_skips_is_let_through(new_run):
    run = new_run()
    run.model.half()
    run.lora()
    run.args.max_steps, before = 8, copy.deepcopy(run.model)
    trainer, guard = guarded(run)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2**26, backoff_factor=0.1)
    trainer.train()
    assert 0 < guard.skipped_steps < 8 and not same(before, run.model)
    assert all(weight.isfinite().all() for weight in run.model.parameters())


def test_a_scaler_does_not_excuse_a_gradient_that_is_always_bad(new_run):
    run = new_run()
    run.args.max_steps = 8
    run.model.lm_head.weight.register_hook(lambda grad: grad * math.nan)
    trainer, guard = guarded(run)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
    with pytest.raises(companion.CompanionError, match=r"gradient of lm_head\.weight"):
        trainer.train()
    assert guard.skipped_steps == 2
