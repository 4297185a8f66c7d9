/**
 * Matching operations across ranks. This is a copy of the rule in nbflight/diagnosis/analysis/matching.py,
 * and tests/diagnosis/matching_vectors.json holds the two to each other.
 */

import { type Group, NONE, type Signature } from "./messages";

/** What sequence numbers count within: a group's collectives, or what one rank sends to another under one tag. */
export class Channel {
  /** False if some of its calls have no number, or if a recv from any rank may have taken some of its sends. */
  isExact = true;
  /** By sequence number. In a channel that is not exact, by position among each rank's unfinished calls. */
  readonly matches = new Map<number, MatchedOperation>();

  constructor(
    readonly group: number,
    /** How many ranks take part in an operation, or Infinity if that is unknown. */
    readonly size: number,
    /** Sender and receiver, or null for collectives. */
    readonly pair: [sender: number, receiver: number] | null,
    readonly tag: number,
  ) {}

  join(position: number, seq: number): MatchedOperation {
    let match = this.matches.get(position);
    if (!match) {
      match = new MatchedOperation(this, seq, position);
      this.matches.set(position, match);
    }
    match.calls++;
    return match;
  }

  leave(match: MatchedOperation): void {
    if (match.position !== null && --match.calls === 0) this.matches.delete(match.position);
  }
}

/** One operation, as all of its ranks take part in it. */
export class MatchedOperation {
  /** How many of its calls the browser has, and how many of those are not queued behind other work. */
  calls = 0;
  arrived = 0;
  firstIssue = Infinity;
  lastArrival = -Infinity;
  /** True if the diagnosis says that it waits for some rank, even one that has issued it. */
  isBlocked = false;

  constructor(
    readonly channel: Channel,
    readonly seq: number,
    /** Its key in the channel, or null for a call that cannot be matched with any other. */
    readonly position: number | null,
  ) {}

  get group(): number {
    return this.channel.group;
  }

  get allHaveArrived(): boolean {
    return this.arrived >= this.channel.size && !this.isBlocked;
  }
}

/** The channels of a job. */
export class Channels {
  readonly inexact = new Set<Channel>();
  private readonly ofGroups: Channel[] = [];
  private readonly ofPairs = new Map<string, Channel>();

  of(rank: number, groupIndex: number, group: Group, { op, peer, tag }: Signature): Channel {
    if (op === "send") return this.ofPair(groupIndex, rank, peer, tag);
    if (op === "recv") return this.ofPair(groupIndex, peer, rank, tag);
    this.ofGroups[groupIndex] ??= new Channel(groupIndex, group.ranks.length || Infinity, null, 0);
    return this.ofGroups[groupIndex];
  }

  markInexact(channel: Channel): void {
    channel.isExact = false;
    this.inexact.add(channel);
  }

  private ofPair(group: number, sender: number, receiver: number, tag: number): Channel {
    const key = `${group} ${sender} ${receiver} ${tag}`;
    const known = this.ofPairs.get(key);
    if (known) return known;
    const channel = new Channel(group, 2, [sender, receiver], tag);
    this.ofPairs.set(key, channel);
    if (this.ofPairs.has(`${group} ${NONE} ${receiver} ${tag}`)) {
      for (const other of this.ofPairs.values()) {
        if (other.group === group && other.pair?.[1] === receiver && other.tag === tag) this.markInexact(other);
      }
    }
    return channel;
  }
}
