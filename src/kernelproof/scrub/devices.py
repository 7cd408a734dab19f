"""Lines that name a device or its maker's brand. Such a line goes whole, since its words are secrets too."""

from kernelproof.scrub.words import fold

_BANNERS = "query device, device id, chip id, CudaDeviceProperties"
_MANAGEMENT_TOOLS = """marketing name, product name, market name, card series, card model, card sku, board id,
    part number, serial number, serial no, asic serial, product serial, vbios, firmware, fw version, ucode, guid, uuid,
    unique id, device name, model name, machine name, runner name, model number, product architecture, product brand,
    hbm, gddr"""
_BRANDS = "radeon, instinct, geforce, quadro, tesla, rtx, epyc, ryzen, xeon, threadripper, Core(TM)"
_SAMPLES = "eng sample, engineering sample, NVIDIA Graphics Device"


def _phrases_by_first_word() -> dict[str, list[str]]:
    phrases: dict[str, list[str]] = {}
    for phrase in ",".join([_BANNERS, _MANAGEMENT_TOOLS, _BRANDS, _SAMPLES]).split(","):
        words = fold(phrase.encode())
        for spelling in (words, ["".join(words)]):  # The second as in serialNumber.
            phrases.setdefault(spelling[0], []).append(f" {' '.join(spelling)} ")
    return phrases


_PHRASES = _phrases_by_first_word()
# Every phrase has one of these. The words that are left out are common in paths, and make no phrase.
TELLING_WORDS = frozenset(" ".join(map("".join, _PHRASES.values())).split()) - {"device", "core", "nvidia"}


def names_a_device(words: list[str]) -> bool:
    if not (first_words := _PHRASES.keys() & words):
        return False
    text = f" {' '.join(words)} "
    return any(phrase in text for word in first_words for phrase in _PHRASES[word])
