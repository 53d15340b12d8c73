// The one tooltip, and the line that marks its step in every chart.

/** Beside a point of the window. With `clear`, a box, it goes below or above that, where no finger or cursor is. */
function showTooltip(rows, x, y, clear) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !rows.length;
  tooltip.replaceChildren(...rows);
  tooltip.style.left = 0; // near the right edge it would be measured squeezed
  const [width, height] = [tooltip.offsetWidth, tooltip.offsetHeight];
  const { clientWidth, clientHeight } = document.documentElement;
  let [left, top] = [x + 24 + width < clientWidth ? x + 16 : x - 16 - width, y + 12];
  if (clear) [left, top] = [x - width / 2, clear.bottom + height < clientHeight ? clear.bottom : clear.top - height];
  tooltip.style.left = `${clamp(left, 4, clientWidth - width - 4)}px`;
  tooltip.style.top = `${clamp(top, 4, clientHeight - height - 4)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
  markStep(null);
}

function markStep(step) {
  const [first, last] = stepRange();
  for (const line of document.querySelectorAll(".cursor")) {
    line.hidden = step === null;
    line.style.left = `${(100 * (step - first)) / (last - first)}%`;
  }
}
