import io

import pytest
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

FONTS = {"R": "/Helvetica", "B": "/Helvetica-Bold", "M": "/Courier"}


def build_dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def draw_text(text, x=50, y=700, size=10, font="R"):
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET"


def draw_lines(lines, x=50, y=700, **options):
    return [draw_text(line, x, y - 12 * index, **options) for index, line in enumerate(lines)]


def build_pdf(pages, bookmarks=(), title=None, user_password=None):
    writer, output = PdfWriter(), io.BytesIO()
    fonts = {
        key: build_dictionary(
            Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject(name)
        )
        for key, name in FONTS.items()
    }
    for commands in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data("\n".join(commands).encode())
        page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(**fonts))
        page.replace_contents(stream)
    for bookmark, page_index in bookmarks:
        writer.add_outline_item(title=bookmark, page_number=page_index)
    if title:
        writer.add_metadata({"/Title": title})
    if user_password is not None:
        writer.encrypt(user_password, "owner", algorithm="AES-256")
    writer.write(output)
    return output.getvalue()


@pytest.mark.parametrize("user_password", [None, ""])
def test_passages_have_title_bookmark_and_page(parse_passages, user_password):
    pages = [[draw_text("It weighs 3 kg.")], [draw_text("Rinse it weekly.")]]
    passages = parse_passages("a.pdf", build_pdf(pages, [("Care", 1)], "Heron", user_password))
    assert [(p.title, p.heading, p.page, p.text) for p in passages] == [
        ("Heron", "", 1, "It weighs 3 kg."),
        ("Heron", "Care", 2, "Rinse it weekly."),
    ]


@pytest.mark.parametrize("drawing_order", ["by column", "right column first", "by line"])
def test_columns_are_read_in_order(parse_passages, drawing_order):
    left = ["The pump moves water from", "the tank to the plants.", "It runs for two minutes in"]
    right = ["every hour of the day.", "The lamp turns on at dawn", "and turns off at dusk."]
    columns = draw_lines(left), draw_lines(right, x=320)
    commands = {
        "by column": [*columns[0], *columns[1]],
        "right column first": [*columns[1], *columns[0]],
        "by line": [command for pair in zip(*columns) for command in pair],
    }[drawing_order]
    heading = draw_text("A heading that is wide enough to span both columns", y=740, size=16)
    (passage,) = parse_passages("a.pdf", build_pdf([[heading, *commands]]))
    assert passage.heading.startswith("A heading") and passage.text == " ".join(left + right)


@pytest.mark.parametrize("page_count", [2, 8])
def test_running_headers_and_page_numbers_are_removed(parse_passages, page_count):
    numbers = range(1, page_count + 1)
    pages = [
        [
            draw_text("Heron manual", y=770),
            draw_text(f"Section {'ABCDEFGH'[number - 1]}", x=480, y=770),
            draw_text(f"Step {number}", y=730, size=14),
            draw_text(f"Valve {number} weighs 3 kg."),
            draw_text(f"Page {number} of {page_count}", x=280, y=30),
        ]
        for number in numbers
    ]
    assert [(p.page, p.heading, p.text) for p in parse_passages("a.pdf", build_pdf(pages))] == [
        (number, f"Step {number}", f"Valve {number} weighs 3 kg.") for number in numbers
    ]


def test_hyphenated_words_are_joined_and_compounds_are_kept(parse_blocks):
    lines = [
        "The spring-loaded valve needs main-",
        "tenance, unlike the self-",
        "cleaning and spring-",
        "loaded VX-",
        "110 and its com-",
    ]
    pages = [draw_lines(lines), [draw_text("partment.")]]
    assert parse_blocks("a.pdf", build_pdf(pages)) == [
        "The spring-loaded valve needs maintenance, unlike the self-cleaning and spring-loaded VX-110 and its "
        "compartment."
    ]


def test_lists_tables_code_and_superscripts_are_recognized(parse_blocks):
    rows = [
        ("Problem", "Fix"),
        ("The pump is too loud", "Tighten all four screws"),
        ("The lamp does not glow", "Replace the main fuse"),
    ]
    commands = [
        "BT /R 10 Tf 50 740 Td (It holds 10) Tj /R 7 Tf 4 Ts (3) Tj /R 10 Tf 0 Ts ( litres. To drain it:) Tj ET",
        *draw_lines(["1. Close the tap and wait until the gauge", "shows zero.", "2. Open the plug."], y=720),
        *(
            draw_text(cell, x, 660 - 14 * index)
            for index, row in enumerate(rows)
            for x, cell in zip((50, 250), row)
        ),
        draw_text("if empty:", y=560, font="M"),
        draw_text("fill(1)", x=74, y=548, font="M"),
        "BT /R 60 Tf 0.7 0.7 -0.7 0.7 200 200 Tm (DRAFT) Tj ET",
    ]
    assert parse_blocks("a.pdf", build_pdf([commands])) == [
        "It holds 10³ litres. To drain it:",
        "1. Close the tap and wait until the gauge shows zero.\n2. Open the plug.",
        "\n".join(map(" | ".join, rows)),
        "```\nif empty:\n    fill(1)\n```",
    ]


def test_table_that_continues_on_the_next_page_repeats_its_header(parse_passages):
    pages = [
        [
            draw_text(cell, x, 700 - 14 * index)
            for index, row in enumerate(rows)
            for x, cell in zip((50, 250), row)
        ]
        for rows in ([("Model", "Bore"), ("A", "30 mm")], [("B", "40 mm"), ("C", "50 mm")])
    ]
    assert [(passage.page, passage.text) for passage in parse_passages("a.pdf", build_pdf(pages))] == [
        (1, "Model | Bore\nA | 30 mm"),
        (2, "Model | Bore\nB | 40 mm\nC | 50 mm"),
    ]
