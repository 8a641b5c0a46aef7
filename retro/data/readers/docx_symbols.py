"""The characters that Word stores as a font's name and a code."""
# ruff: noqa: RUF001

_PRIVATE_AREA = 0xF000  # which Word may add to a symbol font's codes
# Adobe's Symbol font, by the first code of each run. A space stands for a piece of a large sign.
_SYMBOL_RUNS = {
    0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?",
    0x40: "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_",
    0x60: " αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…  ↵",
    0xC0: "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓",
    0xE0: "◊⟨®©™∑           ⟩∫",
}
_SYMBOL_FONT = {
    code: character
    for first, run in _SYMBOL_RUNS.items()
    for code, character in enumerate(run, start=first)
}


def symbol(font: str, code: str) -> str:
    """Return the character for a hexadecimal code, or a space if only its own font knows it."""
    try:
        character = chr(int(code, 16))
    except ValueError:
        return " "
    if font == "Symbol":
        character = _SYMBOL_FONT.get(ord(character) % _PRIVATE_AREA, character)
    return character if character.isprintable() else " "
