// A chat is a tree of turns. An edited question or a regenerated answer is a new branch, so it replaces nothing.
//
// Its records: "summary" for the list; "turn ID" for each turn; "shown", a turn on the branch in view; "editing", the
// question being edited; and "text ID" and "images ID" for the draft of each edit, or of the next message ("new").

import { put, records } from "./storage.js";

const TITLE_LENGTH = 80;

// An id sorts after `previous`, even in the same millisecond or once the clock is set back.
// crypto.randomUUID is missing over plain HTTP.
export function newId(previous = "0") {
  const time = Math.max(Date.now(), parseInt(previous, 36) + 1);
  return `${time.toString(36)}-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
}

export class Chat {
  constructor(id) {
    this.id = id;
    this.records = records(id);
  }

  get turns() {
    const turns = Object.entries(this.records).filter(([name, turn]) => turn && name.startsWith("turn "));
    return turns.map(([, turn]) => turn).sort((one, other) => (one.id < other.id ? -1 : 1));
  }

  turn(id) {
    return this.records[`turn ${id}`];
  }

  // The versions of what follows the turn `id`, or of the first question if that is null.
  children(id) {
    return this.turns.filter(({ parent }) => parent === id);
  }

  // The turns from the first question down to the turn `id`.
  pathTo(id) {
    const path = [];
    for (let turn = this.turn(id); turn; turn = this.turn(turn.parent)) path.unshift(turn);
    return path;
  }

  // The turns in view, each with all its versions.
  get branch() {
    const [chosen, branch] = [new Set(this.pathTo(this.records.shown)), []];
    const children = Map.groupBy(this.turns, ({ parent }) => parent);
    for (let versions = children.get(null); versions; versions = children.get(branch.at(-1).turn.id)) {
      branch.push({ turn: versions.find((turn) => chosen.has(turn)) ?? versions.at(-1), versions });
    }
    return branch;
  }

  show(id) {
    return put(this.id, "shown", id);
  }

  save(turn) {
    put(this.id, `turn ${turn.id}`, { ...turn });
  }

  add(fields) {
    const turn = { id: newId(this.turns.at(-1)?.id), ...fields };
    this.save(turn);
    this.show(turn.id);
    this.#summarize();
    return turn;
  }

  // Removes a turn unless others follow it, and says whether it did.
  prune({ id, parent }) {
    if (this.children(id).length) return false;
    this.show(parent);
    put(this.id, `turn ${id}`, null);
    return true;
  }

  // The question that the draft is to be a new version of, if any.
  get editing() {
    return this.turn(this.records.editing);
  }

  edit(id) {
    put(this.id, "editing", id);
  }

  get draft() {
    const { id = "new", content = "", images = [] } = this.editing ?? {};
    return { content, images, ...this.records[`text ${id}`], ...this.records[`images ${id}`] };
  }

  // The images have a record of their own, or each keystroke would write them again.
  changeDraft({ content, images }) {
    const id = this.editing?.id ?? "new";
    if (content !== undefined) put(this.id, `text ${id}`, { content });
    if (images) put(this.id, `images ${id}`, { images });
    if (!this.turns.length) this.#summarize();
  }

  discardDraft() {
    const id = this.editing?.id ?? "new";
    for (const name of [`text ${id}`, `images ${id}`, "editing"]) put(this.id, name, null);
  }

  // Turns the draft into a question.
  submitDraft() {
    const parent = this.editing ? this.editing.parent : (this.branch.at(-1)?.turn.id ?? null);
    const question = this.add({ role: "user", parent, ...this.draft });
    this.discardDraft();
    return question;
  }

  // Turns a question back into the draft, ahead of whatever has been typed since.
  withdraw(question) {
    this.prune(question);
    const { content, images } = this.draft;
    this.changeDraft({
      content: [question.content, content].filter(Boolean).join("\n"),
      images: [...question.images, ...images],
    });
  }

  #summarize() {
    const first = this.branch[0]?.turn;
    const { content, images } = first ?? this.draft;
    const words = content.trim().slice(0, TITLE_LENGTH).toWellFormed().replace(/\s+/g, " ");
    const title = words || (images.length ? "An image" : "");
    put(this.id, "summary", title ? { title, isDraft: !first, updated: Date.now() } : null);
  }
}
