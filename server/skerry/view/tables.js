// The tables of pairs, islands and a focus's other words, and the slider that moves through the levels.

class Tables {
  // `bindRow(row, words)` makes a row highlight its words. `onChange` is called when the slider moves.
  constructor(panel, data, bindRow, onChange) {
    Object.assign(this, { panel, data, bindRow, slider: panel.querySelector("input") });
    this.slider.addEventListener("input", () => {
      this.renderTables();
      onChange();
    });
    this.renderTables();
  }

  get islands() {
    return this.data.levels[this.slider.value].islands;
  }

  get pairs() {
    return this.data.pairs.slice(0, this.data.levels[this.slider.value].topK);
  }

  // Maps each word of a multi-word island to that island's letter.
  get letters() {
    return new Map(this.islands.flatMap(({ words, letter }) => (letter ? words.map((index) => [index, letter]) : [])));
  }

  renderTables() {
    const { panel, slider, data } = this;
    const { topK } = data.levels[slider.value];
    panel.querySelector("output").textContent = topK;
    slider.setAttribute("aria-valuetext", topK);
    panel.querySelector(".unlisted").hidden = topK <= data.pairs.length || slider.value === slider.defaultValue;

    const pairRows = this.pairs.map((pair) => {
      const row = this.createRow(pair.words, pair.numbers, pair.kind);
      row.cells[0].append(createElement("small", "", ` ${pair.kind} ${pair.spread}`)); // The spread is not the strength's.
      return row;
    });
    const islandRows = this.islands.flatMap((island) => {
      const members = island.words.map((index) =>
        this.createEffectRow([index], data.words[index], island.letter && "member"),
      );
      if (!island.letter) return members;
      const joined = this.createEffectRow(island.words, island, "joined");
      joined.cells[0].prepend(createElement("span", "badge", island.letter), " ");
      return [joined, ...members];
    });
    const otherRows = data.others.map((index) => {
      const row = this.createRow([index], [formatEffect(data.words[index], data.absMax)]);
      if (data.words[index].note) row.cells[0].append(createElement("small", "why", data.words[index].note));
      return row;
    });
    this.replaceRows(".pairs", pairRows, data.pairs.length);
    this.replaceRows(".islands", islandRows, true);
    this.replaceRows(".others", otherRows, otherRows.length);
  }

  replaceRows(selector, rows, isVisible) {
    const table = this.panel.querySelector(selector);
    table.hidden = !isVisible;
    table.tBodies[0].replaceChildren();
    for (const row of rows) table.tBodies[0].append(row);
  }

  createEffectRow(words, { numbers, spread }, className) {
    const row = this.createRow(words, numbers, className);
    if (spread) row.cells[1].append(createElement("small", "spread", spread));
    return row;
  }

  createRow(words, numbers, className) {
    const cells = [
      createElement("td", "", ...renderNames(this.data, words)),
      ...numbers.map((text) => createElement("td", "", text)),
    ];
    const row = createElement("tr", className, ...cells);
    this.bindRow(row, words);
    return row;
  }
}
