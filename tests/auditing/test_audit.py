from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, grey_images, linear, linear_distance
from PIL import Image

import advlib
from advlib import InputError
from advlib.data.image_files import ImageFiles
from advlib.running.cli import main

IMAGES = grey_images(40)
PREDICTED = linear(3)(IMAGES).argmax(1)


def sibling(noise):
    model = linear(3)
    for weight, other in zip(model.parameters(), linear(3, seed=1).parameters(), strict=True):
        weight.data += noise * other.data
    return model


def test_the_table_on_a_linear_model(monkeypatch):
    monkeypatch.setattr("advlib.auditing.search.values_at_once", lambda device: 54 * 7)  # several chunks
    model, member, labels = linear(3), sibling(0.3), PREDICTED.clone()
    labels[:4] = (labels[:4] + 1) % 3
    report = advlib.audit(model, IMAGES, labels, ensemble=[member], quantiles=True)
    table, exact = report.table, linear_distance(model, IMAGES, "linf").numpy()

    assert table.prediction.tolist() == PREDICTED.tolist()
    assert table.distance.tolist() == pytest.approx([0] * 4 + list(exact[4:]), rel=0.01)
    assert [report.settings[k] for k in ("attackable", "eps", "robust")] == pytest.approx(
        np.quantile(exact[4:], [0.5, 0.75, 0.9]), rel=0.01
    )
    assert (table.attackable.sum(), table.robust.sum()) == (4 + 18, 4)
    theirs = linear_distance(member, IMAGES, "linf") * (member(IMAGES).argmax(1) == labels)
    assert table.universally_attackable.equals(table.attackable & (theirs.numpy() < report.settings["attackable"]))
    assert table.js_delta.isna().equals(table.adversarial_prediction == table.prediction)
    assert [sample.row for sample in report.gallery] == list(4 + exact[4:].argsort()[:8])
    assert report.warnings() == []

    outputs, weight = model(IMAGES[4:]).detach(), model[1].weight.detach()
    top, slopes = outputs.topk(2), (weight[labels[4:]][:, None] - weight).abs().sum(2)
    assert table.margin[4:].tolist() == pytest.approx((-top.values.diff()[:, 0]).tolist(), abs=1e-5)
    assert table.gradient[4:].tolist() == pytest.approx(slopes[range(36), top.indices[:, 1]].tolist(), rel=1e-5)
    assert table.falls_to[4:].tolist() == ((top.values[:, :1] - outputs) / slopes).nan_to_num(9).argmin(1).tolist()
    assert (table.margin[:4] < 0).all()
    assert table.falls_to[:4].isna().all()


@pytest.mark.parametrize(("norm", "scale"), [("linf", 1), ("l2", 108**0.5 / 2)])
def test_a_more_robust_model_gets_a_better_report_and_a_comparison_says_by_how_much(norm, scale, tmp_path):
    weak, strong = linear(), linear()
    strong[1].bias.data[0] += 1  # further from the boundary, for the images of class 0
    images = grey_images(80)[weak(grey_images(80)).argmax(1) == 0]
    both = advlib.audit({"weak": weak, "<b>strong": strong}, images, norm=norm)
    exact = [linear_distance(model, images, norm) for model in (weak, strong)]
    for report, distances in zip(both.reports.values(), exact, strict=True):
        assert report.table.attackable.tolist() == (distances < scale * 1.54 / 255).tolist()
        assert report.table.robust.tolist() == (distances > scale * 5.1 / 255).tolist()
    gaps = [
        100 * ((exact[1] > eps).double() - (exact[0] > eps).double()).mean().item() for eps in both.differences().eps
    ]
    assert both.differences()["difference %"].tolist() == pytest.approx(gaps)
    assert both.differences()["difference %_low"].max() > 0
    assert both.most_different().index.tolist() == exact[0].argsort()[:8].tolist()
    assert "<b>strong" not in both.save(tmp_path).read_text(encoding="utf-8")
    assert len(pd.read_csv(tmp_path / "samples.csv")) == 2 * len(images)


def test_exported_files_fool_the_model_when_read_back(tmp_path):
    model, images = linear(3), (IMAGES * 255).round() / 255
    report = advlib.audit(model, images, export=tmp_path / "out")
    table, read = report.table, ImageFiles.of([tmp_path / "out" / name for name in report.table.file])[:]
    assert (model(read).argmax(1).numpy() != table.prediction).all()
    assert table.file_distance.tolist() == pytest.approx((read - images).abs().amax((1, 2, 3)).tolist())
    assert table.file_distance.between(0.99 * table.distance, table.distance + 2 / 255).all()
    assert 0 < report.checks["lost_by_rounding"] < 40
    with pytest.raises(InputError, match="never overwrites"):
        advlib.audit(model, images, export=tmp_path / "out")


def test_siblings_that_follow_the_model_see_features_and_blind_ones_bugs():
    def ignoring_small_changes(x):
        return IMAGES[torch.cdist(x.flatten(1), IMAGES.flatten(1)).argmin(1)] + 0 * x

    options = {"eps": 0.02, "attackable": 0}
    follower = advlib.audit(linear(3), IMAGES, ensemble=[sibling(0.01)], **options).table
    blind = advlib.audit(linear(3), IMAGES, ensemble=[Wrapped(sibling(0.01), ignoring_small_changes)], **options).table
    assert (set(follower.kind.dropna()), set(blind.kind.dropna())) == ({"feature"}, {"bug"})


def test_a_class_without_reference_images_is_counted_not_fatal():
    keep = PREDICTED != 2
    report = advlib.audit(linear(3), IMAGES, ensemble=[sibling(0.3)], reference=IMAGES[keep], eps=0.05)
    table = report.table
    touched = (table.prediction == 2) | (table.adversarial_prediction == 2)
    assert table.js_delta.isna().equals(touched)
    assert f"for 0 images whose prediction did not change, and for {touched.sum()} where" in report.summary()[-1]


def test_masked_gradients_are_flagged_and_the_search_goes_on_without_them():
    report = advlib.audit(Wrapped(linear(3), before=torch.Tensor.detach), IMAGES)
    assert "went on without gradients for 40 of 40" in str(report)
    assert "gradients may be masked" in report._repr_html_()
    assert (report.table.distance / linear_distance(linear(3), IMAGES, "linf").numpy()).median() < 1.1


def test_pictures_are_judged_again_after_rounding():
    images = (IMAGES * 255).round() / 255
    for sample in advlib.audit(linear(3), images).gallery:
        rounded = linear(3)((sample.adversarial[None] * 255).round() / 255).argmax()
        assert sample.survives_rounding == (rounded != linear(3)(sample.source[None]).argmax())
        assert not (sample.survives_rounding and sample.distance < 0.5 / 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ensemble": [linear(3).double()]}, "is in the ensemble"),
        ({"ensemble": [linear(4)]}, "3 classes and its siblings 4"),
        ({"eps": 8}, "8/255"),
        ({"attackable": 0.2, "robust": 0.1}, "swap them"),
        ({"class_names": dict(enumerate("abc"))}, "in a list"),
        ({"class_names": ["a"]}, "give 3"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        advlib.audit(linear(3), IMAGES, **options)


def test_names_stay_text_in_the_page_and_the_spreadsheet(tmp_path):
    names = {"class_names": ["<b>x", "=1+1", "$a_$"], "image_names": ["@<script>"] * 40}
    page = advlib.audit(linear(3), IMAGES, PREDICTED, **names).save(tmp_path).read_text()
    assert "<script>" not in page
    assert "<b>x" not in page
    assert "&lt;b&gt;x" in page
    assert "upper bound" in page
    saved = pd.read_csv(tmp_path / "samples.csv")
    assert (set(saved.label_name), set(saved.name)) == ({"<b>x", "'=1+1", "$a_$"}, {"'@<script>"})


@pytest.fixture
def project(tmp_path, monkeypatch, digit_models, digits):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text("import advlib\ndef net(): return advlib.build_model('tiny_plain', channels=1)")
    for seed, model in enumerate(digit_models):
        torch.save(model.state_dict(), f"{seed}.pt")
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    (tmp_path / "classes.txt").write_text("\r\n".join(words) + "\r\n", encoding="utf-8-sig")
    images, labels = (each[:30] for each in digits)
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / "photos" / words[label].title()).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].mul(255).round().byte().numpy()).save(folder / f"{row:02}.png")
    np.savez("set.npz", images=images, labels=labels)


def test_the_command_gives_one_answer_for_a_folder_an_npz_and_a_named_set(project):
    common = ["--weights", "0.pt", "--sibling", "1.pt", "--sibling", "nets:net@2.pt", "--eps", "20/255"]
    assert main(["audit", "nets:net", "photos", "--classes", "classes.txt", *common, "--out", "folder"]) == 0
    assert main(["audit", "nets.py:net", "set.npz", *common, "--reference", "digits", "--out", "npz"]) == 0
    assert main(["audit", "nets:net", "digits", "--weights", "0.pt", "--out", "named"]) == 0
    folder, npz, named = (pd.read_csv(f"{out}/samples.csv") for out in ("folder", "npz", "named"))
    folder = folder.sort_values("name", key=lambda names: names.str[-6:])
    assert folder.label.tolist() == npz.label.tolist() == named.label[:30].tolist()
    assert folder.distance.sum() == pytest.approx(npz.distance.sum(), rel=0.01)
    assert npz.js_delta.count() > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nets:net", "photos"], "none of the model's classes"),
        (["nets:nett", "digits"], "has no nett()"),
        (["netz:net", "digits"], "No module named 'netz'"),
        (["0.pt", "digits"], "give weights with --weights"),
        (["nets:net", "digits", "--weights", ""], "no weights file"),
        (["nets:net", "fotos"], "no data at fotos"),
        (["nets:net", "classes.txt"], "not an .npz file"),
        (["nets:net", "digits", "--labels", "classes.txt"], "goes with a folder"),
        (["nets:net", "digits", "--compare", "1.pt", "--compare", "1.pt"], "one model twice"),
        (["nets:net", "digits", "--eps", "much"], "write a number"),
        (["nets:net", "digits", "--sibling", "3.pt"], "no weights file 3.pt"),
        (["nets:net", "digits", "--weights", "0.pt", "--sibling", "0.pt"], "is in the ensemble"),
    ],
)
def test_the_command_names_bad_input_in_one_line(project, arguments, message, capsys):
    assert main(["audit", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def audited(*arguments):
    assert main(["audit", *arguments, "--out", "out"]) == 0
    return pd.read_csv("out/samples.csv")


def test_the_command_compares_models_on_labels_from_a_spreadsheet(project, digits):
    rows = [f"{row:02}.png;{label}" for row, label in enumerate(digits[1][:20].tolist())]
    Path("labels.csv").write_text("\r\n".join(["My digits;", ";", "File;Class", *rows, ";"]), encoding="utf-8-sig")
    table = audited("nets:net", "photos", "--weights=0.pt", "--compare=1.pt", "--labels=labels.csv", "--export")
    assert table.model.tolist() == ["0.pt"] * 20 + ["1.pt"] * 20
    assert table.label.tolist() == [digits[1][int(name[-6:-4])] for name in table.name]
    assert len(list(Path("out/adversarial").glob("[12]/*.png"))) == table.file.count() > 30


def test_the_report_says_when_weights_are_averaged_ones(project, digit_models, digits, capsys):
    raw, averaged = advlib.build_model("tiny_plain", channels=1), digit_models[0]
    torch.save({"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}, "last.pt")
    table = audited("nets:net", "set.npz", "--weights", "last.pt")
    assert table.prediction.tolist() == averaged(digits[0][:30]).argmax(1).tolist()
    assert "The weights of last.pt are its averaged ones, state_dict_ema." in capsys.readouterr().out


def class_folders(names):
    """The images of the n-th name have their n-th pixel lit, so nn.Flatten is a perfect model."""
    for index, name in enumerate(names):
        (folder := Path("photos", name)).mkdir(parents=True)
        Image.fromarray(np.eye(len(names), dtype=np.uint8)[[index]] * 255).save(folder / "a.png")
    Path("lit.py").write_text(
        "from torch import nn\n"
        f"def net(): return nn.Sequential(nn.Flatten(), nn.Unflatten(1, (1, {len(names)})), nn.Flatten())"
    )


NUMBERS = [str(number) for number in range(12)]


@pytest.mark.parametrize("limit", [[], ["--limit=3"]])
def test_numbered_folders_in_image_folders_order_need_classes(limit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    class_folders(sorted(NUMBERS))
    assert main(["audit", "lit.py:net", "photos", *limit]) == 1
    assert "on 10 images, and their numbers on 0; list" in capsys.readouterr().err
    Path("classes.txt").write_text("\n".join(sorted(NUMBERS)))
    table = audited("lit.py:net", "photos", "--classes", "classes.txt", *limit)
    assert table.label.equals(table.prediction)


def test_numbered_folders_in_their_own_order_need_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(NUMBERS)
    table = audited("lit.py:net", "photos")
    assert table.label.equals(table.prediction)


def test_class_names_are_shown_as_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(["Pepper,_bell___healthy", "Pepper,_bell___spot", "Pepper", "cafe\u0301"])
    names = ["Pepper,_bell___healthy", "Pepper,_bell___spot", "Pepper", "caf\u00e9"]
    Path("classes.txt").write_text("\n".join(names), "utf-8")
    table = audited("lit.py:net", "photos", "--classes", "classes.txt").sort_values("prediction")
    assert table.label_name.tolist() == names


def test_a_sibling_with_its_classes_in_another_order_is_refused(project, capsys):
    Path("named.py").write_text(
        "from nets import net\n"
        "def named(names): model = net(); model.class_names = list(names); return model\n"
        "def first(): return named('abcdefghij')\n"
        "def second(): return named('bacdefghij')"
    )
    assert main(["audit", "named.py:first", "set.npz", "--sibling", "named.py:second@1.pt"]) == 1
    assert "classes in another order" in capsys.readouterr().err


def test_the_summary_questions_a_model_at_chance_and_never_rounds_agreement_up(digit_models, digits):
    (model, sibling, *_), (images, labels) = digit_models, (each[:30] for each in digits)
    assert "about chance" not in str(advlib.audit(model, images, labels))
    assert "about chance or worse" in str(advlib.audit(model, images, (labels + 1) % 10))

    images, model, sibling = grey_images(300), linear(), linear()
    gaps = model(images).detach().diff()[:, 0]
    sibling[1].bias.data[1] -= gaps[gaps > 0].topk(2, largest=False).values.mean()  # changes one answer in 300
    assert "at least 99% of the clean" in str(advlib.audit(model, images, ensemble=[sibling]))


def test_a_second_audit_never_replaces_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("images.npz", images=grey_images())
    for count in (3, 5):
        assert main(["audit", "torch.nn:Flatten", "images.npz", f"--limit={count}"]) == 0
    assert main(["audit", "torch.nn:Flatten", "images.npz", "--out=audit"]) == 1

    report = advlib.audit(linear(), grey_images())
    assert report.save("mine") == report.save("mine")  # the same report again loses nothing
    with pytest.raises(InputError, match="never overwrites"):
        report.save("audit")
    assert [len(pd.read_csv(f"{folder}/samples.csv")) for folder in ("audit", "audit-2")] == [3, 5]
