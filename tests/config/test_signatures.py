"""The public classes' signatures and docstrings match the declarations in `config.settings`."""

import inspect
import typing

import pytest
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator

import st_hardneg
from st_hardneg.config.settings import CallbackSettings, LossSettings, MinerSettings

SETTINGS_BY_CLASS = {
    st_hardneg.HardNegativeMiner: MinerSettings,
    st_hardneg.ANCERefreshCallback: CallbackSettings,
    st_hardneg.DenoisedMultipleNegativesRankingLoss: LossSettings,
    st_hardneg.CachedDenoisedMultipleNegativesRankingLoss: LossSettings,
}


@pytest.mark.parametrize(("public_class", "settings"), SETTINGS_BY_CLASS.items())
def test_each_setting_is_a_keyword_with_its_default_and_description(public_class, settings):
    parameters, docstring = inspect.signature(public_class).parameters, " ".join(public_class.__doc__.split())
    for name, field in settings.model_fields.items():
        assert parameters[name].default == field.default
        assert f"{name}: {field.description}" in docstring
        if typing.get_origin(field.annotation) is typing.Literal or field.annotation in (int, float, bool):
            assert parameters[name].annotation == field.annotation


@pytest.mark.parametrize("public_class", [*SETTINGS_BY_CLASS, st_hardneg.HardNegativeDataCollator])
def test_every_argument_is_named_typed_and_documented(public_class):
    for name, parameter in inspect.signature(public_class).parameters.items():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation not in (parameter.empty, typing.Any)
        assert f"{name}: " in public_class.__doc__


@pytest.mark.parametrize("name", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"])
def test_loss_signatures_start_with_the_upstream_arguments(name):
    upstream = inspect.signature(getattr(losses, name)).parameters.values()
    denoised = inspect.signature(getattr(st_hardneg, name.replace("Multiple", "DenoisedMultiple"))).parameters.values()
    assert [(value.name, value.default) for value in denoised][: len(upstream)] == [
        (value.name, value.default) for value in upstream
    ]


def test_collator_accepts_the_upstream_arguments():
    upstream = inspect.signature(SentenceTransformerDataCollator).parameters.keys() - {"preprocess_fn"}
    assert upstream <= inspect.signature(st_hardneg.HardNegativeDataCollator).parameters.keys()


def test_dir_lists_the_public_names():
    assert dir(st_hardneg) == sorted(st_hardneg.__all__)
    assert all(getattr(st_hardneg, name).__name__ == name for name in dir(st_hardneg))
