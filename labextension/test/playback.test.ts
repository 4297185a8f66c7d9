import assert from "node:assert/strict";
import { test } from "node:test";
import { busyStretches, shareAt, timeAt } from "../src/data/playback";
import type { RankHistory } from "../src/data/rank-history";

test("Play spends little time where nothing happens", () => {
  const late = { length: 10, begin: (row: number) => 9000 + row * 10, end: (row: number) => 9005 + row * 10 };
  const stretches = busyStretches([late as RankHistory], 10_000);
  assert.ok(shareAt(stretches, 9000) < 0.1);
  assert.ok(Math.abs(timeAt(stretches, shareAt(stretches, 9042)) - 9042) < 1e-6);
});
