"""Lines that describe a device or a host. Such a line goes whole, since its numbers can stand anywhere in it."""

import re

from kernelproof.scrub.words import fold

_BENCH_BANNERS = "query device, device id, pci chip id, gb memory, sclk, mclk, compute capability"
_DEVICE_PROPERTIES = """maxGridDimX, sharedMemPerBlock, maxThreadsPerBlock, warpSize, multiProcessorCount,
    totalGlobalMem, clockRate, memoryClockRate, memoryBusWidth, l2CacheSize, regsPerBlock, pciBusID, pciDeviceID,
    maxThreadsPerMultiProcessor, CudaDeviceProperties, multi_processor_count, total_memory"""
_ROCMINFO = """marketing name, compute unit, compute units, max clock, chip id, asic revision, bdfid, cacheline size,
    simds per cu, shader engines, shader arrs, ucode, watchpts, fbarrier, fbarriers, internal node id, uuid"""
_KFD = """simd count, simd per cu, array count, simd arrays, num xcc, unique id, location id, hive id, gpu id,
    max engine clk, fw version, local mem size, lds size, max waves, num sdma, num cp queues, cpu cores count,
    mem banks count, caches count, links count, gds size, wave front size, simd array, slots scratch, num gws"""
_MANAGEMENT_TOOLS = """product name, market name, card series, card model, card sku, board id, part number,
    serial number, serial no, asic serial, product serial, vbios, firmware, guid, device name, model name,
    machine name, runner name, model number, product architecture, product brand, package power, max power, power cap,
    hbm, hbme, gddr, bit width, num cus"""
_BRANDS = "radeon, instinct, geforce, quadro, tesla, rtx, epyc, ryzen, xeon, threadripper, Core(TM)"
_SAMPLES = "eng sample, engineering sample"
_PHRASES = {
    b" %s " % folded: frozenset(folded.split())
    for phrases in (_BENCH_BANNERS, _DEVICE_PROPERTIES, _ROCMINFO, _KFD, _MANAGEMENT_TOOLS, _BRANDS, _SAMPLES)
    for phrase in phrases.encode().split(b",")
    for folded in (fold(phrase.strip()), fold(phrase.strip()).replace(b" ", b""))  # And as in serialNumber.
}
_ROCMINFO_NUMBER = re.compile(rb"\d\(0x[0-9a-f]")  # As in `L2:  4096(0x1000) KB`.
_MONITOR_ROW = re.compile(rb"\d(?:\xc2\xb0)?[Cc] [^\r\n]{0,80}?\d ?W\b")  # A temperature, then a power.


class DeviceLines:
    """Looks only for what a block of text may have. It is false if that is nothing."""

    def __init__(self, block: bytes, words: set[bytes]) -> None:
        self._phrases = [phrase for phrase, its_words in _PHRASES.items() if its_words <= words]
        if self._phrases:
            folded = b" %s " % b" ".join(fold(block).splitlines())
            self._phrases = [phrase for phrase in self._phrases if phrase in folded]
        self._has_a_phrase: dict[bytes, bool] = {}
        self._forms = [_ROCMINFO_NUMBER] * (b"(0x" in block) + [_MONITOR_ROW] * (b"w" in words)

    def __bool__(self) -> bool:
        return bool(self._phrases or self._forms)

    def includes(self, line: bytes) -> bool:
        if (folded := fold(line)) not in self._has_a_phrase:
            self._has_a_phrase[folded] = any(map((b" %s " % folded.rstrip()).__contains__, self._phrases))
        return self._has_a_phrase[folded] or (bool(self._forms) and any(form.search(line) for form in self._forms))
