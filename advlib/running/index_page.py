"""index.html: what was asked, on which networks and data, what came out, and the evidence."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import yaml

from advlib.display import forest
from advlib.display.formatting import DATASET_TITLES, render
from advlib.models.own import short_names

QUESTIONS = {
    "A": "Paper A, “Adversarial Samples Are Not Created Equal”, asks whether a tiny change that fools an image "
    "classifier moves real features of the data, or hits a bug of that one network, which its siblings do not notice.",
    "B": "Paper B, “Identifying Adversarially Attackable and Robust Samples”, asks whether a detector can tell which "
    "images are easy or hard to attack, for a network that it has never seen.",
}
VERDICTS = {"held": "held", "not held": "did not hold", "undecided": "undecided", "not testable": "could not be tested"}


def index_page(records: Sequence[Any]) -> str:
    claims = [claim for number, record in enumerate(records, 1) for claim in _claims_of(record, number)]
    claims.sort(key=lambda claim: (claim["id"], claim["dataset"]))
    for position, claim in enumerate(claims, 1):
        claim["anchor"] = f"claim{position}"
    return render("index.html", notebooks=records, claims=claims, story=_story(records, claims), rule_at=forest.RULE_AT)


def _claims_of(record: Any, number: int) -> list[dict[str, Any]]:
    """With their places in the forest plot, and links to the outputs that they name."""
    claims = []
    for row in (row for output in record["outputs"] for row in output.get("claims", ())):
        links = [
            (f"{kind} “{output['title'].partition('. ')[0].rstrip('.')}”", f"#n{number}-{position}")
            for position, output in enumerate(record["outputs"], 1)
            for kind in ("figure", "table")
            if output.get(kind) in row.get("evidence", {}).get(kind, ())
        ]
        links.append(("the notebook", quote(record["page"])))
        claims.append(row | {"links": links, "strips": forest.strips(row.get("conditions", ()))})
    return claims


def _story(records: Sequence[Any], claims: Sequence[dict[str, Any]]) -> dict[str, Any]:
    texts = {record["dataset"]: record["settings"] for record in records if record["dataset"]}
    settings = {dataset: next(yaml.safe_load_all(text)) for dataset, text in texts.items()}
    datasets = " and ".join(DATASET_TITLES.get(name, name) for name in settings)
    papers = sorted({claim["id"][0] for claim in claims if claim["published"]})
    paragraphs = [" ".join(QUESTIONS[paper] for paper in papers)] if papers else []
    outcome = [_networks(paper, each) for paper in papers for each in settings.values()]
    if claims:
        counts = Counter(claim["verdict"] for claim in claims)
        parts = ", ".join(f"{counts[verdict]} {words}" for verdict, words in VERDICTS.items() if counts[verdict])
        outcome.append(f"Of {len(claims)} claim{'s' * (len(claims) > 1)} on {datasets}: {parts}.")
        paragraphs.append(" ".join(dict.fromkeys(outcome)))
    title = f"Adversarial samples on {datasets}" if datasets else "Results"
    return {"title": title, "paragraphs": paragraphs, "has_several_datasets": len(settings) > 1}


def _networks(paper: str, settings: dict[str, Any]) -> str:
    a, b = settings["a"], settings["b"]
    if paper == "B":
        *seen, target = short_names([*b["seen"], b["target"]])
        return f"For B the detector learnt from {', '.join(seen)}, and was tested on {target}."
    if a["networks"]:
        return f"For A this run used the trained networks {', '.join(short_names(a['networks']['standard']))}."
    (design,) = short_names([a["architecture"]])
    return f"For A this run trained several seeds of the network {design}, for {a['training']['epochs']} epochs."
