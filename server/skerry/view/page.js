// One rendered result: updates its colors, links, lists and tooltip on user input.

const PRINTED_WIDTH = "640px";
const STICKY_MARGIN = 16;
const HINT = "Underlined words have sources. Point at one, click it, or select several.";

class Picture {
  abortController = new AbortController();

  constructor(root) {
    const find = (selector) => root.querySelector(selector);
    const { signal } = this.abortController;
    this.root = root;
    this.data = JSON.parse(root.dataset.result);
    this.words = [...root.querySelectorAll(".word")];
    this.tabs = [...root.querySelectorAll(".tabs button")];
    [this.figure, this.svg, this.tip, this.list] = [".figure", ".links", ".tip", ".list"].map(find);
    if (find(".tables")) this.tables = new Tables(find(".tables"), this.data, this.bindRow, () => this.update());
    if (find(".part"))
      this.answer = new Answer(find(".answer"), (isSettled) => this.handleSelection(isSettled), signal);
    this.isTablesTabOpen = Boolean(this.tables) && !this.list;
    this.reserveLinkSpace();
    this.underlineAnswer();

    this.words.forEach((word, index) => {
      word.classList.toggle("repeated", Boolean(this.data.words[index].copies));
      // This listener is first, because the tooltip is positioned for the word's final location in the viewport.
      word.addEventListener("focus", () => word.matches(":focus-visible") && this.scrollToWord(index));
      word.addEventListener("keydown", (event) => this.moveFocus(index, event));
      onHoverOrFocus(word, (isActive) => (isActive ? this.showWordDetails(index) : this.highlightWords([])));
    });
    if (this.words.length) this.words[0].tabIndex = 0; // Tab enters the prompt even if it has no features.
    this.tabs.forEach((tab, index) => tab.addEventListener("click", () => this.openTab(index)));
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.handleEscape(), { signal });

    // No script runs during print layout, so the picture is fixed to a width that fits the paper.
    addEventListener("beforeprint", () => this.setWidth(PRINTED_WIDTH), { signal });
    addEventListener("afterprint", () => this.setWidth(""), { signal });
    const resizeObserver = new ResizeObserver(() => this.drawLinks());
    resizeObserver.observe(this.svg.parentElement);
    addEventListener("resize", () => this.updateStickyColumn(), { signal });
    signal.addEventListener("abort", () => resizeObserver.disconnect());
    this.update();
  }

  // Reserves space at the words of every pair that the slider can show, so that toggling links moves no line.
  reserveLinkSpace() {
    const pairs = this.tables || this.answer ? this.data.pairs : selectSources(this.data, [0, 0]).pairs;
    this.root.style.setProperty("--pairs", pairs.length);
    for (const index of pairs.flatMap((pair) => pair.words)) this.words[index].classList.add("linked");
  }

  // Underlines each word of the answer that has a source, more strongly for a stronger one.
  underlineAnswer() {
    const { parts, minEffect, absMax } = this.data;
    this.answer?.parts.forEach((part, index) => {
      const strongest = Math.max(0, ...parts[index].effects.map(([, effect]) => effect));
      if (strongest >= minEffect)
        part.style.setProperty("--underline-intensity", `${30 + 70 * Math.min(strongest / absMax, 1)}%`);
    });
  }

  // Makes a table or list row highlight its words on hover, and scroll to them on click.
  bindRow = (row, words) => {
    row.tabIndex = 0;
    onHoverOrFocus(row, (isActive) => this.highlightWords(isActive ? words : []));
    row.addEventListener("click", () => this.scrollToWord(words[0]));
    row.addEventListener("keydown", (event) => event.key === "Enter" && this.scrollToWord(words[0]));
  };

  // Moves the focus over all measured words. Tab stops only at features, so a long prompt is quick to pass.
  moveFocus(index, event) {
    const next = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: this.words.length - 1 }[event.key];
    if (!this.words[next] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.words[next].focus({ preventScroll: true });
    this.scrollToWord(next);
  }

  // Scrolling does not move a sticky column, so one that is taller than the viewport could hide the focus.
  updateStickyColumn() {
    const isTall = this.root.querySelector(".main").offsetHeight + STICKY_MARGIN > innerHeight;
    this.root.classList.toggle("tall", isTall);
  }

  openTab(index) {
    this.isTablesTabOpen = index === 1;
    if (this.isTablesTabOpen && this.answer) this.answer.selectRange(null);
    else this.update();
  }

  handleSelection(isSettled) {
    if (this.answer.selectedRange) this.isTablesTabOpen = false;
    this.update();
    if (isSettled && this.answer.selectedRange && this.current.sources.length)
      this.scrollToWord(this.current.sources[0].wordIndex);
  }

  handleEscape() {
    if (!this.tip.hidden) this.highlightWords([]);
    else if (this.answer?.range) this.answer.selectRange(null);
  }

  setWidth(width) {
    this.root.style.width = width;
    this.drawLinks();
  }

  // Renders the selected range of the answer, or else the whole target.
  update() {
    const { data, answer, tables } = this;
    const range = answer?.range;
    const fullRange = [0, Math.max(data.parts.length - 1, 0)];
    this.isShowingTables = this.isTablesTabOpen && !range;
    this.current = selectSources(data, range ?? fullRange);
    if (this.isShowingTables) Object.assign(this.current, { pairs: tables.pairs, ranks: tables.letters });

    this.root.classList.toggle("with-tables", this.isTablesTabOpen);
    this.root.classList.toggle("on-tables", this.isShowingTables);
    this.tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", this.isTablesTabOpen === (index === 1)));
    this.words.forEach((word, index) => {
      const entry = this.current.effects.get(index);
      word.dataset.kind = entry ? (entry.exact ? "exact" : "estimate") : "unmeasured";
      word.classList.toggle("source", !this.isShowingTables && this.current.ranks.has(index));
      setColor(word, (entry?.effect ?? 0) / data.absMax);
    });
    if (this.list && !this.isShowingTables) {
      const title = range
        ? ["Sources of ", answer.quoteRange(range)]
        : [answer ? "Sources of all its words" : "Sources"];
      const [first, last] = range ?? fullRange;
      const quotePart = last > first && answer && ((index) => answer.quoteRange([index, index]));
      this.list.replaceChildren(...renderSourceList(data, this.current, title, quotePart, this.bindRow));
    }
    answer?.render(range ? [answer.quoteRange(range), " · ", ...renderSummary(data, this.current)] : [HINT]);
    this.drawLinks();
    this.highlightWords([]);
  }

  drawLinks() {
    this.updateStickyColumn();
    this.paths = drawLinks(this.svg, this.words, this.current.pairs, this.current.ranks);
  }

  // Outlines `words` and `related`, and dims the links of other words.
  highlightWords(words, related = []) {
    for (const word of this.root.querySelectorAll(".highlighted, .related"))
      word.classList.remove("highlighted", "related");
    for (const index of words) this.words[index].classList.add("highlighted");
    for (const index of related) this.words[index].classList.add("related");
    this.paths.forEach((path, rank) => {
      const shared = this.current.pairs[rank].words.filter((index) => words.includes(index));
      path.classList.toggle("dim", shared.length < Math.min(words.length, 2));
    });
    this.colorAnswerBy(words.length === 1 && !this.answer?.selectedRange ? words[0] : null);
    this.tip.hidden = true;
  }

  // Colors each word of the answer by the effect that the prompt word at `wordIndex` has on it.
  colorAnswerBy(wordIndex) {
    this.answer?.parts.forEach((part, index) => {
      const [, effect = 0] = this.data.parts[index].effects.find(([sourceIndex]) => sourceIndex === wordIndex) ?? [];
      setColor(part, effect / this.data.absMax);
    });
  }

  showWordDetails(index) {
    const { data, answer } = this;
    const word = data.words[index];
    const island = this.isShowingTables && this.tables.islands.find((candidate) => candidate.words.includes(index));
    this.highlightWords(
      [index],
      ((island ? island.words : word.copies) ?? []).filter((other) => other !== index),
    );
    if (island) {
      const islandText = island.letter ? `\n${this.describeEffect(`island ${island.letter}`, island)}` : "";
      return this.showTip(index, this.describeEffect("this word", word) + islandText);
    }
    const entry = this.current.effects.get(index);
    const effectText = entry
      ? `in context${entry.exact ? "" : ", estimated"}: ${formatEffect(entry, data.absMax)}`
      : "not measured";
    const scope = answer?.range ? ["for ", answer.quoteRange(answer.range), "\n"] : [];
    const copies = entry && word.copies ? `\nrepeated text: ${word.copiesNote}` : "";
    this.showTip(index, ...scope, effectText, copies, word.note ? `\n${word.note}` : "");
  }

  describeEffect(title, { numbers: [attribution, ...bySide], spread }) {
    const sides = this.data.sides.map((name, side) => `${name} ${bySide[side]}`);
    return `${title}: ${attribution} ${spread}\n${sides.join(", ")}`;
  }

  // The tooltip is inside the figure, so it scrolls with its word.
  showTip(index, ...content) {
    const { tip } = this;
    tip.replaceChildren(...content);
    tip.hidden = false;
    const [word, origin] = [this.words[index], this.figure].map((node) => node.getBoundingClientRect());
    const fitsBelow = word.bottom + 6 + tip.offsetHeight <= document.documentElement.clientHeight;
    const top = fitsBelow ? word.bottom + 6 : Math.max(word.top - 6 - tip.offsetHeight, 0);
    const left = (word.left + word.right - tip.offsetWidth) / 2 - origin.left;
    tip.style.top = `${top - origin.top}px`;
    tip.style.left = `${Math.max(0, Math.min(left, origin.width - tip.offsetWidth))}px`;
  }

  // Scrolls by the minimum that shows a word above the sticky answer.
  scrollToWord(index) {
    const coveredHeight = this.root.querySelector(".answer")?.offsetHeight ?? 0;
    this.words[index].style.scrollMargin = `40px 0 ${coveredHeight + 24}px`;
    this.words[index].scrollIntoView({ block: "nearest" });
  }
}

const pictures = new WeakMap();

// Makes the fragment in `container` interactive.
function attach(container) {
  const root = container.querySelector(".skerry");
  pictures.set(container, root && new Picture(root));
}

// Replaces the content of `container` with `fragment`. If the answer is unchanged, the selection is kept.
function draw(container, fragment) {
  const getAnswerText = (picture) => picture?.answer?.parts.map((part) => part.textContent).join("\0");
  const previous = pictures.get(container);
  const hadFocus = previous?.answer?.box === document.activeElement;
  previous?.abortController.abort();
  container.innerHTML = fragment;
  attach(container);
  const current = pictures.get(container);
  if (current?.answer && getAnswerText(current) === getAnswerText(previous)) {
    current.answer.cursor = previous.answer.cursor;
    if (hadFocus) current.answer.box.focus({ preventScroll: true });
    if (previous.answer.selectedRange) current.answer.selectRange(previous.answer.selectedRange, false);
  }
}
