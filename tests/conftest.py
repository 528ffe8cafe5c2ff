import copy
import functools
import gc
import subprocess
import sys

import pytest
import torch
from hypothesis import settings
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from companion.course import data, falcon, retraining

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES = {
    "llama": ("llama", {**SMALL, "intermediate_size": 64, "num_key_value_heads": 2}),
    "gpt2": ("gpt2", SMALL),
    "mpt": ("mpt", SMALL),
    **{f"falcon-{name}": ("falcon", SMALL | layout) for name, layout in falcon.LAYOUTS.items()},
}


@functools.cache
def real_tokenizer(family):
    if family == "llama":
        return retraining.llama_tokenizer()
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


@pytest.fixture
def build():
    """Makes a tiny model of a real architecture, with a real tokenizer that fits it."""

    def build(name, spare_rows=0, **overrides):
        model_type, sizes = ARCHITECTURES.get(name, (name, SMALL))
        tokenizer = copy.deepcopy(real_tokenizer("llama" if name == "llama" else "gpt2"))
        config = AutoConfig.for_model(
            model_type,
            vocab_size=len(tokenizer) + spare_rows,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            initializer_range=0.2,  # large enough for a wrong position to show in the logits
            **sizes,
            **overrides,
        )
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval(), tokenizer

    return build


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="session")
def portuguese():
    return data.texts("portuguese", 300)


@pytest.fixture
def cli():
    def cli(*arguments, **options):
        command = [sys.executable, "-m", "companion", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return cli


def pytest_collection_finish():
    gc.freeze()  # every Trainer run collects garbage, which is slow among the libraries' objects


def pytest_unconfigure():
    gc.unfreeze()  # DuckDB reports each of its objects that is left at exit as a leak.


def pytest_collection_modifyitems(items):
    """The lessons go first, so that parallel workers end together."""
    items.sort(key=lambda item: item.originalname != "test_the_lesson_runs_with_its_solutions")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    for line in sorted(value for report in reports for _, value in report.user_properties):
        terminalreporter.write_line(line)
