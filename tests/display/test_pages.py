"""A run's pages and exports, and the audit's page."""

import re
import shutil
import subprocess
from urllib.parse import unquote

import nbformat
import pandas as pd
import pytest
from helpers import LOWEST_CONTRAST, PARAMETERS, START, TINY, grey_images, linear, write_notebook

import advlib
from advlib import InputError
from advlib.display import forest, plots
from advlib.display.formatting import readable
from advlib.display.latex import as_latex
from advlib.display.notebook_page import as_page
from advlib.experiments import Claim, Condition
from advlib.experiments.project import HOME
from advlib.experiments.published import published_claim, published_estimates, published_table
from advlib.intervals import Estimate
from advlib.running.cli import main
from advlib.running.parameters import reject_misspelt
from advlib.running.steps import _claims_in

CHANGES = [f"--set={change}" for change in (*TINY, "a={ensemble_size: 1, adversary: {steps: 1}}")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Of two partial runs, and moved afterwards."""
    folder = tmp_path_factory.mktemp("pages")
    assert main(["run", "21", *CHANGES, f"--out={folder}/first"]) == 0
    assert 'href="20_' not in (folder / "first/21_detectors.html").read_text().replace("data-href", "")
    assert main(["run", "11", "20", *CHANGES, f"--out={folder}/first"]) == 0
    return (folder / "first").rename(folder / "moved")


def test_no_link_is_dead_and_nothing_comes_from_outside(results):
    assert '<a href="20_attackability.html"' in (results / "21_detectors.html").read_text()
    for page in results.glob("*.html"):
        text = page.read_text()
        assert "<script" not in text
        for target in re.findall(r' (?:href|src)="(?!data:)([^"]+)"', text):
            file, _, anchor = unquote(target).partition("#")
            assert (results / file).is_file() if file else f'id="{anchor}"' in text, target


def test_each_claim_links_to_its_evidence_and_no_table_passes_for_a_claim(results):
    index = (results / "index.html").read_text()
    claim = next(part for part in index.split('class="claim ') if "Claim B2," in part)
    anchor = re.search(r'href="#([^"]+)">table', claim)[1]
    assert "tables/B3.csv" in index.split(f'id="{anchor}"')[1].partition("</figure>")[0]
    assert not re.search(r"(Table|Figure) [AB]\d", index)
    assert "Of 4 claims on digits" in index
    assert pd.read_csv(results / "claims.csv").published.notna().all()


def test_each_table_and_figure_has_its_export(results):
    for folder, suffixes in (("tables", (".csv", ".tex")), ("figures", (".png", ".pdf"))):
        first, second = ({path.stem for path in (results / folder).glob(f"*{suffix}")} for suffix in suffixes)
        assert first == second != set()
    for path in results.glob("figures/*.pdf"):
        width = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", path.read_bytes())[1]) / 72
        assert width < 1.05 * plots.WIDTH, path
    assert b"/Subtype /Image" not in (results / "figures/bug_shares.pdf").read_bytes()
    assert '"pdf"' not in (results / "11_composition.ipynb").read_text()


HOSTILE = pd.DataFrame({"ε_f % ⊥": ["[a] $5 & 50%_#", "*~^\\input{x} <é> قط ą"], "n_seeds": ["1.0 [−0.5, 2.0]", "–"]})


def test_a_users_text_stays_text_in_latex():
    text = as_latex(HOSTILE, "One\nline.")
    assert text.startswith("% One line.\n")
    assert r"{[}a] \$5 \& 50\%\_\# & 1.0 {[}$-$0.5, 2.0] \\" in text
    assert (text.count("rule"), "\\input" in text, text.isascii()) == (3, False, True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_the_tables_compile_alone_and_inside_a_paper(results, tmp_path):
    (tmp_path / "hostile.tex").write_text(as_latex(HOSTILE, ""))
    letters = pd.DataFrame({"letter": [chr(code) for code in (*range(0x500), *range(0x2000, 0x2300))]})
    (tmp_path / "letters.tex").write_text(as_latex(letters.groupby(letters.index // 40).sum(), ""))
    inputs = "".join(f"\\input{{{path}}}\n\n" for path in (*tmp_path.glob("*.tex"), *results.glob("tables/*.tex")))
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}" + inputs + r"\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    for path in (tmp_path / "paper.tex", tmp_path / "hostile.tex", results / "tables/A2.tex"):
        subprocess.run(["pdflatex", "-halt-on-error", path], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
        assert (tmp_path / path.with_suffix(".pdf").name).exists()


@pytest.mark.parametrize("path", sorted((HOME / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_formula_is_typeset(path):
    notebook = nbformat.read(path, 4)
    notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "markdown"]
    formulas = sum(len(re.findall(r"\$\$.+?\$\$|\$.+?\$", cell.source, re.S)) for cell in notebook.cells)
    body = as_page(notebook, "", None, "index.html", path.parent).partition("<body>")[2]
    assert (body.count("<math"), re.findall(r"\$|\\\w+", body)) == (formulas, [])


ODD = """
import matplotlib.pyplot as plt
from IPython.display import Javascript, display
from advlib.experiments import Claim
columns = {"defence": ["None", "NA"], "": [1, 2], "rate": [1e-4, 5e-5], "f_low": [1, 2], "eps": ["8/255", "no"]}
run.table("odd", columns, "")
run.judge(Claim("A1", "My own first claim."))
display(Javascript("document.title = 1"))
"""


def test_a_users_odd_notebook_comes_through_whole(tmp_path):
    path = write_notebook(tmp_path / "mine.ipynb", ("parameters", PARAMETERS), START, ODD)
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_markdown_cell(r"![a plot](beside.png) and $\text{a<b}$"))
    nbformat.write(notebook, path)
    shutil.copyfile(HOME / "docs/explorer.png", tmp_path / "beside.png")
    assert main(["run", str(path), f"--out={tmp_path}/out"]) == 0
    csv, tex, page, index = (
        (tmp_path / "out" / name).read_text()
        for name in ("tables/odd.csv", "tables/odd.tex", "mine.html", "index.html")
    )
    assert csv.splitlines()[:2] == ["defence,,rate,f_low,eps,dataset", "None,1,0.0001,1,8/255,digits"]
    assert "NA & 2 & 0.00005 & 2 & no" in tex
    assert ("<script" in page, "a&lt;b" in page, 'src="data:image/png' in page) == (False, True, True)
    assert ("Published" in index, "this run trained" in index) == (False, False)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda run: run.table("t", [], ""), "give it some"),
        (lambda run: run.table("t", pd.DataFrame([[1, 2]], columns=["a", "a"]), ""), "its own name"),
        (lambda run: Claim(1, "A number for an id."), "needs text"),
        (
            lambda run: run.judge(Claim("C", "", [Condition("", Estimate(1, 0, 2, 9), 0)]).shown_in(table="tpyo")),
            "'tpyo'",
        ),
    ],
)
def test_a_slip_in_a_report_is_named_where_it_is_made(slip, message):
    with pytest.raises(InputError, match=message):
        slip(advlib.start())


def test_only_a_whole_interval_is_folded_and_only_l2_changes_the_unit():
    table = pd.DataFrame({"eps": [4 / 255, None], "norm": [3, 4], "x": [1.0, 2.0], "x_low": [0.5, 1.5]})
    assert readable(table).to_numpy().tolist() == [["4/255", "3", "1.000", "0.500"], ["–", "4", "2.000", "1.500"]]


def test_the_notebooks_state_the_claims_whose_published_figures_are_known():
    claims = {}
    for path in (HOME / "notebooks").glob("*.ipynb"):
        claims |= _claims_in(nbformat.read(path, 4))
    assert len(claims) >= 12  # the others are worked out by their rule
    assert [name for name, statement in claims.items() if not published_claim(name, statement)] == []


def test_the_forest_puts_the_claims_side_to_the_right():
    def condition(value, published=(), **bounds):
        return Condition("", Estimate(value, value - 1, value + 1, 9), **bounds).numbers() | {"published": published}

    up, down, between, missing = (
        condition(4, [11], above=0),
        condition(4, below=5),
        condition(1, above=0, below=2),
        condition(float("nan"), above=0),
    )
    strips = forest.strips([up, down, between, missing])
    assert [(each["low"], each["value"], each["high"], each["far_bound"]) for each in strips] == [
        (50, 56, 62, 100),
        (44, 38, 32, 100),
        (32, 38, 44, 44),
    ]
    assert strips[0]["published"] == [98]


def test_the_published_estimates_follow_from_the_published_tables():
    def table(name):
        found = published_table(name, "cifar10").table
        return found.set_index(found.columns[0]).astype(float)

    bugs, accuracy = "below_0.1", "random_target_accuracy"
    means = table("A7").drop(columns="clean_accuracy").mean(axis=1)
    expected = {
        ("A1", "% keeping the target: ordinary − Eq 6"): table("A1").target["T(X_adv)"]
        - table("A1").target["T(X⊥_adv)"],
        ("A2", "% bugs: smallest ε − largest ε"): table("A2")[bugs].iloc[0] - table("A2")[bugs].iloc[-1],
        ("A7", "mean accuracy under attack: M_R − M"): means.M_R - means.M,
        ("A7", "mean accuracy under attack: M_adv − M_R"): means.M_adv - means.M_R,
    }
    for eps, gap in (table("A3") - table("A2"))[accuracy].dropna().items():
        expected["A3", f"accuracy at {eps * 255:g}/255: adversarial − standard"] = gap
    for eps, gap in (table("A2") - table("A4"))[bugs].items():
        expected["A5", f"% bugs at {eps * 255:g}/255: standard − SAM"] = gap
    for recipe, norm in [(recipe, norm) for recipe in ("sam", "adversarial") for norm in ("l2", "linf")]:
        sizes = table("A5")[f"{norm}_mean"]
        expected["A6", f"mean ε_f in {norm}: {recipe} / standard"] = sizes[recipe] / sizes.standard
    for name, value in pd.concat([table("A8"), table("A9")]).accuracy.items():
        expected["A9", f"test accuracy from {name}"] = value
    for attack, value in pd.concat([table("B4"), table("B8")]).mean(axis=1).items():
        expected["B3", f"Spearman, FGSM with {attack} on any"] = value
    rows = [("B1", "attackable", table("B2").loc["uni"]), ("B2", "robust", table("B3").loc["uni"])]
    for claim, kind, row in [*rows, *(("B4", kind, row) for kind, row in table("B5").iterrows())]:
        expected |= {(claim, f"best F1, {kind}: deep − {name}"): row.deep - row[name] for name in ("conf-s", "conf-u")}
    for key, value in expected.items():
        assert published_estimates(*key) == pytest.approx([value], rel=3e-3, abs=1e-9), key
    assert published_estimates("A3", "accuracy at 55/255: adversarial − standard") == []


@pytest.mark.parametrize("slip", ["sead", "Seed", "setings", "profil", "dataste"])
def test_a_misspelt_parameter_is_an_error_until_the_cell_runs_without_it(slip):
    cell = 'profile = "demo"\ndataset = None\nseed = None\nsettings = []\nseeds = [1]\nsize = 3'
    with pytest.raises(InputError, match=f"Unknown parameter '{slip}'; did you mean"):
        reject_misspelt([f"{cell}\n{slip} = 3", "import advlib"])
    assert reject_misspelt([f"{cell}\n{slip} = 3", "import advlib", cell]) is None


def test_a_budget_that_changes_no_sample_is_named(capsys, tmp_path):
    assert main(["run", "12", *CHANGES, "--set=a={sharpness_eps: 1e-7, fmn_steps: 2}", f"--out={tmp_path}/out"]) == 1
    assert "raise a.sharpness_eps" in capsys.readouterr().err


CUT_OFF = """() => [...document.querySelectorAll(".numbers td, img, .claim, .forest svg")]
  .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth + 1).length"""


@pytest.mark.slow
def test_pages_are_readable_offline_on_a_phone_in_the_dark_and_on_paper(results, browser, tmp_path):
    report = advlib.audit(linear(), grey_images(), ensemble=[linear(seed=1)], class_names=["قطة", "كلب"])
    audit = report.save(tmp_path / "audit")
    assert (tmp_path / "audit/samples.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    both = advlib.audit({"one": linear(), "two": linear(seed=1)}, grey_images()).save(tmp_path / "both")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    for path in (*results.glob("*.html"), both, audit):
        page.goto(path.as_uri())
        for width, media, scheme in ((390, "screen", "dark"), (1280, "screen", "light"), (688, "print", "light")):
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(media=media, color_scheme=scheme)
            assert page.evaluate(CUT_OFF) == 0, (path, width)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (path, width)
            assert page.locator("body").evaluate_all(LOWEST_CONTRAST) >= 4.5, (path, scheme)
    assert set(requests) <= {"file", "data"}
    before, after = (each.bounding_box()["x"] for each in page.locator("b > bdi").all()[:2])
    assert before < after
