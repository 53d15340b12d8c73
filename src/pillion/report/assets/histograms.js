// Histograms over time, as a heat map: steps across, values up, and colour for the share of values in a bin.

class Histograms extends Chart {
  constructor(run, { name, items }, runs, onZoom) {
    super(name, runs, onZoom);
    Object.assign(this, { run, items, steps: items.map((item) => item.step) });
    if (runs.length > 1) this.figures.append(el("span.faint", dot(run.colour), run.name));
  }

  draw() {
    const [low, high] = [
      Math.min(...this.items.map((item) => item.min)),
      Math.max(...this.items.map((item) => item.max)),
    ];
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
      // Each one covers the steps since the one before it.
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

  describe(step) {
    const item = this.items.find((each) => each.step >= step) ?? this.items.at(-1);
    const total = item.counts.reduce((sum, inBin) => sum + inBin, 0);
    return [
      el(
        "div",
        el("b", `${number(item.min)} to ${number(item.max)}`),
        el("span.faint", `step ${count(item.step)}, ${plural(total, "value")}`),
      ),
      ...(item.nan || item.inf ? [el("div.bad", `${count(item.nan)} NaN, ${count(item.inf)} infinite`)] : []),
    ];
  }
}
