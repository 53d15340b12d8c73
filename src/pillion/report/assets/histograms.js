// Histograms over time, as a heat map: steps across, values up, and colour for the share of values in a bin.

class Histograms extends Chart {
  constructor(run, { name, items, count: logged }) {
    super(name);
    Object.assign(this, { run, items, steps: items.map((item) => item.step), value: null });
    if (runs.length > 1) this.figures.append(el("span.faint", dot(run.colour), run.name));
    this.tellIfThinned(items.length, logged, "histogram");
  }

  /** Each one covers the steps since the one before it. */
  indexAt(step) {
    const at = this.steps.findIndex((each) => each >= step);
    return at < 0 ? this.steps.length - 1 : at;
  }

  draw() {
    const [first, last] = stepRange().map((step) => this.indexAt(step));
    const inView = this.items.slice(first, Math.max(first, last) + 1);
    const [low, high] = [Math.min(...inView.map((item) => item.min)), Math.max(...inView.map((item) => item.max))];
    const data = [this.steps, this.steps.map(() => null)];
    this.mount(data, [{}], { range: () => padded(low, high, false) }, { draw: [(plot) => this.drawBins(plot)] });
  }

  drawBins(plot) {
    const { ctx: context, bbox: box } = plot;
    const [across, up] = ["x", "y"].map((axis) => (value) => Math.round(plot.valToPos(value, axis, true)));
    const [paint, bad] = [colour(this.run.colour), colour("bad")];
    context.save();
    context.clip(new Path2D(`M${box.left} ${box.top}h${box.width}v${box.height}h${-box.width}z`));
    this.items.forEach(({ step, min, max, counts, nan, inf }, at) => {
      const right = Math.max(across(step), box.left + 4 * (step === 0));
      const left = Math.min(across(this.steps[at - 1] ?? 2 * step - (this.steps[1] ?? 2 * step)), right - 4);
      const [most, width] = [Math.max(...counts), (max - min) / counts.length];
      context.fillStyle = paint;
      counts.forEach((inBin, bin) => {
        const [bottom, top] = [up(min + bin * width), up(min + (bin + 1) * width)];
        context.globalAlpha = inBin && 0.06 + 0.94 * (inBin / most) ** 0.8;
        context.fillRect(left, top, right - left, width ? bottom - top : 2);
      });
      context.globalAlpha = 1;
      if (nan || inf)
        drawShape(context, "gap", (left + right) / 2, box.top + 5 * devicePixelRatio, devicePixelRatio, bad);
    });
    context.restore();
  }

  stops() {
    return this.steps;
  }

  /** The keyboard's bin: the one at the height that it has climbed to, and at first the fullest. */
  chosenBin(item) {
    if (this.value === null) return item.counts.indexOf(Math.max(...item.counts));
    return clamp(binAt(item, this.value), 0, item.counts.length - 1);
  }

  climb(step, bins) {
    const item = this.items[this.indexAt(step)];
    this.value = edgeOf(item, clamp(this.chosenBin(item) + bins, 0, item.counts.length - 1) + 0.5);
  }

  describe(step, _, value) {
    const item = this.items[this.indexAt(step)];
    const total = item.counts.reduce((sum, inBin) => sum + inBin, 0);
    const bin = value === undefined ? this.chosenBin(item) : binAt(item, value);
    const span = (...ends) => ends.map((end) => number(end, digitsFor(ends))).join(" to ");
    const row = (ends, note) => el("div", el("b", span(...ends)), el("span.faint", note));
    return [
      row([item.min, item.max], `step ${count(item.step)}, ${plural(total, "value")}`),
      bin in item.counts && row([edgeOf(item, bin), edgeOf(item, bin + 1)], `${count(item.counts[bin])} in this bin`),
      (item.nan || item.inf) && el("div.bad", `${count(item.nan)} NaN, ${count(item.inf)} infinite`),
    ].filter(Boolean);
  }
}

const edgeOf = ({ min, max, counts }, bin) => min + ((max - min) * bin) / counts.length;
const binAt = ({ min, max, counts }, value) =>
  max > min ? Math.floor(((value - min) / (max - min)) * counts.length) : counts.findIndex(Boolean);
