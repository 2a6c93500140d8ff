//! Which of the free GPUs a request gets.
//!
//! A set of GPUs scores the sum of its pairs. The free GPUs are divided into sets of the size asked
//! for, and one smaller set of those left over, so that the total is highest. The request gets the
//! best full set of that division, which leaves well-linked sets for the requests after it.
//!
//! The benchmark includes this file, so it uses nothing else of the crate.

use std::cmp::Reverse;

/// The most candidates for which the best division is found for certain.
const EXACT_LIMIT: usize = Set::BITS as usize;
/// How many starting points are tried for each set of a larger division.
const SEEDS: usize = 64;
const SWAP_ROUNDS: usize = 8;

/// One bit for each candidate.
type Set = u16;

/// The positions of `count` candidates, ascending; the lowest win among equals. `scores` is
/// symmetric, and `count` is from 1 to its length.
pub(crate) fn choose(scores: &[Vec<u32>], count: usize) -> Vec<usize> {
    let all_alike = || (0..scores.len()).all(|a| scores[a][..a].iter().all(|score| *score == scores[1][0]));
    if count == scores.len() || all_alike() {
        (0..count).collect()
    } else if count == 1 {
        vec![worst_linked(scores)]
    } else if scores.len() <= EXACT_LIMIT {
        exact(scores, count)
    } else {
        approximate(scores, count)
    }
}

/// Every division into single GPUs scores 0. So take the one that will be missed least: the one
/// whose best link is weakest, then its second best, and so on.
fn worst_linked(scores: &[Vec<u32>]) -> usize {
    let links = |gpu: &usize| {
        let mut links = scores[*gpu].clone();
        links.swap_remove(*gpu);
        links.sort_unstable_by_key(|score| Reverse(*score));
        links
    };
    (0..scores.len()).min_by_key(links).unwrap_or(0)
}

/// A dynamic programme over what is left to divide, from the smallest remainders up.
///
/// The lowest candidate left has to go into some set, so only its sets are tried. Once n sets are
/// taken the n lowest candidates are gone, so few of the 65,536 remainders need solving.
fn exact(scores: &[Vec<u32>], count: usize) -> Vec<usize> {
    let candidates = scores.len();
    let splits = Splits::new(candidates, count);
    let sizes = (count + 1..=candidates).filter(|size| size % count == 0 || size % count == candidates % count);
    let remainders = |size: usize| {
        let gone = (candidates - size).div_ceil(count);
        splits.patterns(size, candidates - gone).iter().map(move |pattern| usize::from(*pattern) << gone)
    };
    // A set of at most `count` keeps its own score, and a larger one gets that of its best division.
    let mut totals = set_scores(scores);
    for size in sizes.clone() {
        for left in remainders(size) {
            let mut best = 0;
            splits.each(left, size, |set| best = best.max(totals[set] + totals[left ^ set]));
            totals[left] = best;
        }
    }
    let full_sets = || splits.patterns(count, candidates).iter().map(|set| usize::from(*set));
    // With the bits in reverse, lower positions weigh more.
    let rank = |set: &usize| (totals[*set], set.reverse_bits());
    let best_of_all = full_sets().max_by_key(rank).unwrap_or(0);
    // Back down, through every set and remainder that some best division has. Where links are much
    // alike that is nearly all of them, but then the best set of all is soon among them.
    let mut in_best = vec![false; totals.len()];
    in_best[totals.len() - 1] = true;
    for size in sizes.rev() {
        for left in remainders(size) {
            if in_best[left] && !in_best[best_of_all] {
                splits.each(left, size, |set| {
                    if totals[set] + totals[left ^ set] == totals[left] {
                        (in_best[set], in_best[left ^ set]) = (true, true);
                    }
                });
            }
        }
    }
    let chosen = full_sets().filter(|set| in_best[*set]).max_by_key(rank).unwrap_or(0);
    (0..candidates).filter(|position| chosen >> position & 1 == 1).collect()
}

/// The ways to take one set out of a remainder.
struct Splits {
    count: usize,
    /// For each number of bits, the patterns that have that many, ascending.
    patterns: Vec<Vec<Set>>,
}

impl Splits {
    fn new(candidates: usize, count: usize) -> Self {
        let mut patterns = vec![Vec::new(); candidates + 1];
        (0..1_usize << candidates).for_each(|pattern| patterns[pattern.count_ones() as usize].push(pattern as Set));
        Self { count, patterns }
    }

    /// Every choice of `bits` among the lowest `width`.
    fn patterns(&self, bits: usize, width: usize) -> &[Set] {
        let all = &self.patterns[bits];
        &all[..all.partition_point(|pattern| usize::from(*pattern) >> width == 0)]
    }

    /// Visits each set that the lowest of the `size` members of `left` can go into.
    fn each(&self, left: usize, size: usize, mut visit: impl FnMut(usize)) {
        // Bit n of a pattern stands for the nth of the other members. Each table maps five bits.
        let mut tables = [[0; 32]; 3];
        let mut others = left & (left - 1);
        let lowest = left ^ others;
        for n in 0..size - 1 {
            let member = others & others.wrapping_neg();
            others ^= member;
            let (without, with) = tables[n / 5].split_at_mut(1 << (n % 5));
            with.iter_mut().zip(without).for_each(|(with, without)| *with = *without | member as Set);
        }
        // The one smaller set is still to be made as long as the rest does not divide evenly.
        for taken in [self.count, size % self.count].into_iter().filter(|taken| *taken > 0) {
            for pattern in self.patterns(taken - 1, size - 1).iter().map(|pattern| usize::from(*pattern)) {
                let picked = tables[0][pattern & 31] | tables[1][pattern >> 5 & 31] | tables[2][pattern >> 10 & 31];
                visit(lowest | usize::from(picked));
            }
        }
    }
}

/// The score of every set, each from those of three smaller ones.
fn set_scores(scores: &[Vec<u32>]) -> Vec<u64> {
    let mut sums = vec![0; 1 << scores.len()];
    for set in (1..sums.len()).filter(|set| !set.is_power_of_two()) {
        let a = set.trailing_zeros() as usize;
        let b = (set ^ 1 << a).trailing_zeros() as usize;
        sums[set] = sums[set ^ 1 << a] + sums[set ^ 1 << b] - sums[set ^ 1 << a ^ 1 << b] + u64::from(scores[a][b]);
    }
    sums
}

/// Takes out the best set that it can grow, again and again, and then improves that division by swaps.
fn approximate(scores: &[Vec<u32>], count: usize) -> Vec<usize> {
    let mut left: Vec<_> = (0..scores.len()).collect();
    let mut sets = Vec::new();
    while left.len() > count {
        let seeds = (0..left.len()).step_by(left.len().div_ceil(SEEDS));
        let set = best_of(seeds.map(|seed| grow(scores, &left, seed, count)), scores);
        left.retain(|gpu| !set.contains(gpu));
        sets.push(set);
    }
    sets.push(left);
    for _ in 0..SWAP_ROUNDS {
        if !swap(scores, &mut sets) {
            break;
        }
    }
    best_of(sets.into_iter().filter(|set| set.len() == count), scores)
}

fn best_of(sets: impl Iterator<Item = Vec<usize>>, scores: &[Vec<u32>]) -> Vec<usize> {
    let ranked = |mut set: Vec<usize>| {
        set.sort_unstable();
        (Reverse(set.iter().map(|gpu| link_worth(scores, *gpu, &set)).sum::<u64>()), set)
    };
    sets.map(ranked).min().map(|(_, set)| set).unwrap_or_default()
}

/// What the links of `gpu` to the others of a set are worth.
fn link_worth(scores: &[Vec<u32>], gpu: usize, set: &[usize]) -> u64 {
    set.iter().filter(|other| **other != gpu).map(|other| u64::from(scores[gpu][*other])).sum()
}

/// Starts from `pool[seed]`, and adds whichever is best linked to those already taken.
fn grow(scores: &[Vec<u32>], pool: &[usize], seed: usize, count: usize) -> Vec<usize> {
    let mut pulls: Vec<_> = pool.iter().map(|gpu| (*gpu, 0)).collect();
    let mut set = vec![pulls.remove(seed).0];
    while set.len() < count {
        let newest = &scores[set[set.len() - 1]];
        pulls.iter_mut().for_each(|(gpu, link_worth)| *link_worth += u64::from(newest[*gpu]));
        let next = (0..pulls.len()).min_by_key(|place| Reverse(pulls[*place].1)).unwrap_or(0);
        set.push(pulls.remove(next).0);
    }
    set
}

/// Makes each exchange between two sets that raises the total. False if there was none.
fn swap(scores: &[Vec<u32>], sets: &mut [Vec<usize>]) -> bool {
    let mut improved = false;
    for split in 1..sets.len() {
        let (earlier, later) = sets.split_at_mut(split);
        let second = &mut later[0];
        for first in earlier {
            let width = second.len();
            for (i, j) in (0..first.len() * width).map(|pair| (pair / width, pair % width)) {
                let (a, b) = (first[i], second[j]);
                let now = link_worth(scores, a, first) + link_worth(scores, b, second);
                let swapped =
                    link_worth(scores, a, second) + link_worth(scores, b, first) - 2 * u64::from(scores[a][b]);
                if swapped > now {
                    (first[i], second[j], improved) = (b, a, true);
                }
            }
        }
    }
    improved
}

#[cfg(test)]
mod tests;
