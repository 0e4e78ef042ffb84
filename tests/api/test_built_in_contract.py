"""Every registered method passes the checks of `bench check`."""

import pytest
from support import CLASSIFICATION_METHODS, CLIP_METHODS, VIT_METHODS
from tiny_vits import DIGIT_VIT_SPEC, FAST_VIT_SETTINGS

from bench.diagnostics.contract import check_method
from bench.plugins import find_method, load_plugins

MAX_VALUES = {"steps": 2, "copies": 2, "views": 2, "source_images": 200}  # the contract does not depend on them
CHEAP_SETTINGS = {"watt": {"steps": 1, "rounds": 1}, "vte": {"templates": "model"}}


@pytest.mark.parametrize("method", CLASSIFICATION_METHODS + CLIP_METHODS + VIT_METHODS)
def test_built_in_method_satisfies_the_contract(method, minimally_trained_models, monkeypatch, request):
    monkeypatch.setattr("bench.engine.source_data.MAX_STATISTICS_IMAGES", MAX_VALUES["source_images"])
    load_plugins()
    parameters = find_method(method).parameters
    overrides = {
        name: limit
        for name, limit in MAX_VALUES.items()
        if name in parameters and (parameters[name].default or 0) > limit
    }
    models = {"models": request.getfixturevalue("tiny_clip")} if method in CLIP_METHODS else {}
    if method in VIT_METHODS:
        models, overrides = {"models": DIGIT_VIT_SPEC}, FAST_VIT_SETTINGS[method]
    check_results = list(check_method(method, set={method: overrides | CHEAP_SETTINGS.get(method, {})}, **models))
    assert check_results and [result for result in check_results if result.failure] == []
