// The configs side by side, with the keys that differ first.

function configCard() {
  const cell = (value) => el("td.setting", el("div", value ?? el("span.faint", "not set")));
  const rows = [...report.config]
    .sort((one, other) => other.differs - one.differs)
    .map(({ key, differs, values }) => {
      const cells = differs ? values.map(cell) : [Object.assign(cell(values[0]), { colSpan: runs.length })];
      if (differs) cells.forEach((each, at) => (each.dataset.run = printable(runs[at].name))); // a phone has no header
      return el(differs ? "tr.differs" : "tr", el("td.setting.key", key), cells);
    });
  const header = [el("th.key", "Key"), runs.map((run) => el("th", dot(run.colour), run.name))];
  return el("div.card.settings", el("div.scrolls", tableOf(header, rows)));
}
