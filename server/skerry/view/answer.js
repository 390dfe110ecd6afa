// Hover and selection over the answer's words. A range is the indices of its first and last part.

const MAX_QUOTE_CHARS = 40;

class Answer {
  selectedRange = null; // The range chosen by a click, a text selection or a key. It stays until it is cleared.
  previewedRange = null; // The range under the pointer or the keyboard cursor.
  anchor = 0; // The fixed end of a range that is being extended.
  cursor = 0; // The answer is one tab stop, and the arrow keys move this index within it.

  // `onChange(isSettled)` is called whenever the range may have changed. `isSettled` is false during a drag.
  constructor(section, onChange, signal) {
    this.onChange = onChange;
    this.box = section.querySelector("p");
    this.parts = [...section.querySelectorAll(".part")];
    this.status = section.querySelector(".status span");
    this.clearButton = section.querySelector("button");

    this.parts.forEach((part, index) => {
      part.addEventListener(
        "pointerenter",
        (event) => event.pointerType !== "touch" && this.previewRange([index, index]),
      );
      part.addEventListener("pointerdown", () => (this.wasSelected = this.isSelected(index)));
      part.addEventListener("click", (event) => this.handleClick(index, event));
    });
    const { box } = this;
    box.addEventListener("focus", () => box.matches(":focus-visible") && this.previewRange([this.cursor, this.cursor]));
    box.addEventListener("keydown", (event) => this.handleKey(event));
    box.addEventListener("mousedown", (event) => event.shiftKey && event.preventDefault()); // It would select text.
    for (const event of ["pointerleave", "blur"]) box.addEventListener(event, () => this.previewRange(null));
    this.clearButton.addEventListener("click", () => this.selectRange(null));
    document.addEventListener("selectionchange", () => this.syncTextSelection(), { signal });
  }

  get range() {
    return this.selectedRange ?? this.previewedRange;
  }

  quoteRange([first, last]) {
    const text = this.parts.slice(first, last + 1).map((part) => part.textContent);
    const characters = [...text.join("").replace(/\s+/g, " ").trim()];
    const half = MAX_QUOTE_CHARS / 2;
    const excerpt =
      characters.length > MAX_QUOTE_CHARS
        ? [...characters.slice(0, half), "…", ...characters.slice(-half)]
        : characters;
    return createElement("q", "", createElement("bdi", "", excerpt.join("")));
  }

  isSelected(index) {
    return String(this.selectedRange) === String([index, index]);
  }

  previewRange(range) {
    const isSame = String(range) === String(this.previewedRange);
    this.previewedRange = range;
    if (!this.selectedRange && !isSame) this.onChange(false);
  }

  // Selects the range between an anchor and a cursor, in either order. With null, clears the selection.
  selectRange(ends, isSettled = true) {
    this.selectedRange = ends && [Math.min(...ends), Math.max(...ends)];
    this.previewedRange = null;
    if (ends) [this.anchor, this.cursor] = ends;
    else if (this.getTextSelection().length) getSelection().removeAllRanges();
    this.onChange(isSettled);
  }

  handleClick(index, { shiftKey, detail }) {
    if (shiftKey && this.selectedRange) this.selectRange([this.anchor, index]);
    else this.selectRange(this.wasSelected && detail < 2 ? null : [index, index]);
  }

  handleKey(event) {
    const index = this.cursor;
    const next = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: this.parts.length - 1 }[event.key];
    if (event.key === "Enter" || event.key === " ") {
      this.selectRange(this.isSelected(index) ? null : [index, index]);
    } else if (this.parts[next] && !event.altKey) {
      this.cursor = next;
      this.parts[next].scrollIntoView({ block: "nearest" });
      if (event.shiftKey) this.selectRange([this.selectedRange ? this.anchor : index, next]);
      else if (this.selectedRange) this.selectRange([next, next]);
      else this.previewRange([next, next]);
    } else {
      return;
    }
    event.preventDefault();
  }

  // Returns the indices of the parts that overlap the browser's text selection, if that begins in the answer.
  getTextSelection() {
    const selection = getSelection();
    if (selection.isCollapsed || !this.box.contains(selection.anchorNode)) return [];
    const range = selection.getRangeAt(0);
    return [...this.parts.keys()].filter((index) => {
      const word = this.parts[index].lastChild.firstChild;
      if (!word || !range.intersectsNode(word)) return false;
      const endsBefore = range.endContainer === word && range.endOffset === 0;
      const startsAfter = range.startContainer === word && range.startOffset === word.length;
      return !endsBefore && !startsAfter;
    });
  }

  syncTextSelection() {
    const indices = this.getTextSelection();
    if (indices.length) this.selectRange([indices[0], indices.at(-1)], false);
  }

  // Highlights the range, and shows `summary` under the answer.
  render(summary) {
    const [first, last] = this.range ?? [0, -1];
    this.parts.forEach((part, index) => {
      part.classList.toggle("chosen", first <= index && index <= last);
      part.classList.toggle("cursor", index === this.cursor);
    });
    this.box.classList.toggle("has-selection", Boolean(this.selectedRange));
    this.clearButton.disabled = !this.selectedRange;
    this.status.replaceChildren(...summary);
  }
}
