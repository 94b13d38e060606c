"""Each run's colour and label, and CSS-only toggles that hide or highlight a run."""

from collections.abc import Sequence

from t5jax.reports.page import Html, render_tag
from t5jax.reports.runs import Run

_COLOURS = (
    *("#1f6fd0", "#e8710a", "#1a9850", "#d7263d", "#8a4fd3"),
    *("#8c564b", "#e05fb4", "#4d5560", "#a8a000", "#00a9bd"),
)
_DASHES = ("none", "7 4", "1 4", "8 4 1 4")
_STYLE = """
.legend { position: sticky; top: 0; z-index: 3; display: flex; flex-wrap: wrap; gap: .1rem 1rem;
  max-height: 18vh; overflow: auto; margin-top: 1.5rem; padding: .5rem 0; font-size: .85rem;
  background: #fff; border-bottom: 1px solid var(--rule) }
.legend label { cursor: pointer; display: flex; align-items: baseline; overflow-wrap: anywhere }
.legend input { margin: 0 .4em 0 0; flex: none; translate: 0 .15em; accent-color: var(--faint) }
span:has(> .swatch) { display: inline-flex; align-items: baseline; gap: .4em }
.swatch { flex: none; width: 22px; height: 10px }
.swatch path { stroke-width: 2.5 }
"""


def render_label(run: Run) -> Html:
    """Returns the name of `run` with a swatch of its line style."""
    swatch = render_tag("svg", render_tag("path", d="M1 5h20"), class_="swatch")
    return render_tag("span", swatch, run.name, class_=_get_css_class(run))


def render_run_group(run: Run, paths: Html) -> Html:
    """Returns `paths` as an SVG group in the colour of `run`, with its name as the tooltip."""
    return render_tag("g", render_tag("title", run.name), paths, class_=_get_css_class(run))


def render_toggles(runs: Sequence[Run]) -> Html:
    """Returns the legend, with one checkbox for each of `runs`."""
    checkbox = Html('<input type="checkbox" checked>')
    labels = (
        render_tag("label", checkbox, render_label(run), class_=_get_css_class(run)) for run in runs
    )
    return render_tag("div", *labels, class_="legend")


def make_style(runs: Sequence[Run]) -> str:
    """Returns the CSS of the legend, and each run's colour, dash pattern and toggle rules."""
    rules = [_STYLE]
    for run in runs:
        dash_index, colour_index = divmod(run.index, len(_COLOURS))
        selector = f".{_get_css_class(run)}"
        colour, dashes = _COLOURS[colour_index], _DASHES[dash_index % len(_DASHES)]
        rules.append(
            f"{selector} {{ --colour: {colour}; --dashes: {dashes} }}\n"
            f".legend:has({selector} input:not(:checked)) ~ * g{selector} {{ display: none }}\n"
            f"@media (hover) {{ .legend:has({selector}:hover :checked) "
            f"~ * svg svg g:not({selector}) "
            "{ opacity: .1 } }\n"
        )
    return "".join(rules)


def _get_css_class(run: Run) -> str:
    return f"r{run.index}"
