from neurologic_ltl import SearchConfig, parse
from neurologic_ltl.data.recipes import format_prompt
from neurologic_ltl.data.requests import build_request


def test_only_recipe_prompts_get_the_recipe_stop_string_and_budget():
    plain, recipe = (
        build_request(text, parse("rice"), SearchConfig())
        for text in ("Plain rice", format_prompt("Plain rice", ["rice"]))
    )
    assert (plain.extra_stop_strings, plain.default_token_budget) == ((), 48)
    assert (recipe.extra_stop_strings, recipe.default_token_budget) == (("<INSTR_END>",), 256)
