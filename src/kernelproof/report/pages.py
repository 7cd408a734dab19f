"""The report as HTML: a mail, and a page that needs no other file."""

import base64
import functools
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

from kernelproof.report import escaping, wording
from kernelproof.report.model import Report
from kernelproof.report.page_data import page_data
from kernelproof.results.outcome import Outcome

MOST_IN_A_MAIL = 20  # Tests in each list.


def as_mail(report: Report) -> str:
    return _render("mail.html", report, listings=wording.listings(report), most=MOST_IN_A_MAIL)


def as_page(report: Report) -> str:
    script, style = (_file(name) for name in ("page.js", "page.css"))
    # No `<` may stay, or the text could end its element.
    data = escaping.json_line(page_data(report)).replace("<", "\\u003c")
    return _render(
        "page.html",
        report,
        listings=wording.listings(report),
        data=Markup(data),
        script=Markup(script),
        style=Markup(style),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _file(name: str) -> str:
    return resources.files("kernelproof.report").joinpath("templates", name).read_text(encoding="utf-8")


def _render(template: str, report: Report, **more: object) -> str:
    totals = wording.totals(report)
    columns = [outcome for outcome in Outcome if totals[outcome]]
    page = _environment().get_template(template).render(report=report, totals=totals, columns=columns, **more)
    return escaping.markup_in_a_log(page)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_file),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: escaping.printable(value) if type(value) is str else value,
    )
    environment.globals["wording"] = wording
    environment.filters |= {"line": escaping.on_one_line, "number": "{:,}".format, "ran_on": wording.ran_on}
    environment.tests["link"] = escaping.is_link
    return environment
