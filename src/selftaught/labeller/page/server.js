// Talking to the server. Changes wait in the browser's storage until the server has them on disk.

const PREFIX = `${location.pathname}outbox `; // each sheet has an address of its own
const RETRY = 1000; // milliseconds

export class Refused extends Error {} // sending it again would not help

export async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body && post).catch(() => {
    throw new Error("The server does not answer. If it has stopped, run the same command again.");
  });
  if (!response.ok) throw new (response.status === 400 ? Refused : Error)(await response.text());
  return response.json();
}

export class Outbox {
  // `onSent` gets the server's reply to each batch, or a Refused. `onDelay` gets the error of each failed try.
  constructor(onSent, onDelay) {
    Object.assign(this, { onSent, onDelay, batches: [], sent: Promise.resolve(), made: 0 });
    const leftOver = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    for (const key of leftOver.sort()) this.#queue({ key, changes: JSON.parse(localStorage.getItem(key)) });
  }

  add(changes) {
    const key = `${PREFIX}${Date.now()} ${String(this.made++).padStart(9, "0")}`;
    localStorage.setItem(key, JSON.stringify(changes));
    this.#queue({ key, changes });
  }

  get names() {
    return new Set(this.batches.flatMap((batch) => batch.changes.map((change) => change.name)));
  }

  #queue(batch) {
    this.batches.push(batch);
    this.sent = this.sent.then(() => this.#send(batch));
  }

  async #send({ key, changes }) {
    let reply;
    while (!reply) {
      reply = await ask("changes", { changes }).catch(async (error) => {
        if (error instanceof Refused) return error;
        this.onDelay(error);
        await new Promise((resume) => setTimeout(resume, RETRY));
      });
    }
    localStorage.removeItem(key);
    this.batches.shift();
    this.onSent(reply, changes);
  }
}
