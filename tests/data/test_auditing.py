from helpers import make_noise, write_image

from satclf import data


def test_audit_reports_counts_unreadable_files_and_conflicts(tmp_path):
    chips = make_noise((3, 64, 64, 3))
    images = {"a/1": chips[0], "a/2": chips[1], "<b>/3": chips[0], "<b>/4": chips[1, ::-1]}
    for name, pixels in images.items():
        write_image(tmp_path / "data" / f"{name}.png", pixels)
    write_image(tmp_path / "data/a/small.png", chips[2, :20, :30])
    (tmp_path / "data/a/bad.png").write_text("no")
    audit = data.audit(tmp_path / "data")
    assert audit.counts.to_dict() == {"<b>": 2, "a": 3}
    assert audit.sizes.to_dict() == {"64×64": 4, "30×20": 1}
    assert audit.dtypes.to_dict() == {"uint8": 5}
    assert audit.unreadable["id"].tolist() == ["a/bad.png"]
    expected_exact = {"<b>/3.png": True, "a/1.png": True, "<b>/4.png": False, "a/2.png": False}
    assert audit.conflicts.set_index("id")["exact"].to_dict() == expected_exact
    assert "bad.png" in str(audit)
    audit.save(tmp_path / "audit.html")
    html = (tmp_path / "audit.html").read_text("utf-8")
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


def test_thumbnails_use_one_stretch_and_true_colour_for_16_bit_chips():
    pixels = make_noise((40, 16, 16, 4), "uint16") // 30 + 1000
    pixels[:20, ..., 2] += 3000
    chips = data.from_arrays(pixels, ["red"] * 20 + ["dark"] * 20, bands=["B02", "B03", "B04", "B08"])
    sheet = data.audit(chips).sheet
    assert sheet["red"].shape == (16, 16 * 18, 3)
    assert sheet["red"][:, :16, 0].mean() > 200 > 55 > sheet["dark"][:, :16, 0].mean()
