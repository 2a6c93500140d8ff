//! Which of the free GPUs a request gets.

/// The positions of `count` well-linked candidates, ascending. The lowest win among equals.
pub(crate) fn choose(scores: &[Vec<u32>], count: usize) -> Vec<usize> {
    let mut chosen = vec![0];
    while chosen.len() < count {
        let gain = |next: &usize| chosen.iter().map(|&taken| u64::from(scores[taken][*next])).sum::<u64>();
        let best = (0..scores.len()).rev().filter(|next| !chosen.contains(next)).max_by_key(gain);
        chosen.push(best.expect("count is at most the number of candidates"));
    }
    chosen.sort_unstable();
    chosen
}
