import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { groupBy } from "../src/data/group-by";
import { FAILED, REJECTED, STARTED } from "../src/data/messages";
import { Store } from "../src/data/store";
import { type Job, updateOf, wait } from "./support";

type Vector = Job & { name: string; matches: number[][][] };
const vectors: Vector[] = JSON.parse(readFileSync("../tests/diagnosis/matching_vectors.json", "utf8"));
const groups = [{ name: "0", ranks: [0, 1] }];

function matchesOf(store: Store): number[][][] {
  const calls = store.histories.flatMap(({ matches, columns }, rank) =>
    matches.map((match, row) => ({ match, reference: [rank, columns.id[row]], flags: columns.flags[row] })),
  );
  return groupBy(calls, ({ match }) => match)
    .filter((members) => members.length > 1 || !(members[0].flags & REJECTED))
    .map((members) => members.map(({ reference }) => reference))
    .sort();
}

for (const vector of vectors) {
  test(`as in the diagnosis, ${vector.name}`, () => {
    assert.deepEqual(matchesOf(new Store(updateOf(vector))), vector.matches.toSorted());
  });
}

test("a call that is rejected after it was sent leaves its match", () => {
  const store = new Store(updateOf({ groups, operations: [0, 1].map((rank) => ({ rank, id: 0, state: STARTED })) }));
  const rejected = { rank: 0, id: 0, state: FAILED, flags: REJECTED };
  store.apply(updateOf({ groups, operations: [rejected] }));
  assert.deepEqual(matchesOf(store), [[[1, 0]]]);
  assert.equal(store.histories[1].ready(0), Infinity);
});

test("a stuck send without a number is waiting, and not in transfer", () => {
  const send = { rank: 0, id: 0, op: "send", peer: 1, seq: 0, state: STARTED };
  assert.equal(new Store(updateOf({ groups, operations: [send] })).histories[0].ready(0), Infinity);
});

test("an operation that all have issued is in transfer, unless the diagnosis says that it waits", () => {
  const operations = [0, 1].map((rank) => ({ rank, id: 0, state: STARTED, issued: 1 + rank }));
  const ready = (job: Job) => new Store(updateOf(job)).histories[0].ready(0);
  assert.equal(ready({ groups, operations }), 2);
  assert.equal(ready({ groups, operations, diagnosis: { waits: [wait([0], [1])] } }), Infinity);
});

test("old operations are forgotten, with their matches", () => {
  const operations = Array.from({ length: 20 }, (_, id) => ({ rank: 0, id, seq: id + 1 }));
  const [history] = new Store(updateOf({ groups, operations, limit: 8 })).histories;
  assert.deepEqual([history.length, history.find(11), history.find(12)], [8, -1, 0]);
  assert.equal(history.matches[0].channel.matches.size, 8);
});
