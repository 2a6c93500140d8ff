//! The patterns in the names of a job's output files, which are Slurm's.

use super::AllocationId;

/// As in Slurm, a greater width counts as this one.
const MAX_WIDTH: usize = 10;

/// What follows one `%`.
pub(crate) struct Pattern<'a> {
    digits: &'a str,
    /// `None` at the end of the name.
    pub letter: Option<char>,
}

impl Pattern<'_> {
    pub(crate) fn width(&self) -> usize {
        if self.digits.is_empty() { 0 } else { self.digits.parse().unwrap_or(MAX_WIDTH).min(MAX_WIDTH) }
    }

    pub(crate) fn as_written(&self) -> String {
        format!("%{}{}", self.digits, String::from_iter(self.letter))
    }
}

/// What `value` gives is not searched for patterns again.
pub(crate) fn replace_patterns<E>(name: &str, value: impl Fn(Pattern<'_>) -> Result<String, E>) -> Result<String, E> {
    let (mut replaced, mut rest) = (String::new(), name);
    while let Some((before, after)) = rest.split_once('%') {
        let (digits, after) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
        let mut letters = after.chars();
        replaced += before;
        replaced += &value(Pattern { digits, letter: letters.next() })?;
        rest = letters.as_str();
    }
    Ok(replaced + rest)
}

/// What the patterns stand for, for one job or member.
pub(crate) struct Patterns<'a> {
    pub id: &'a AllocationId,
    pub number: u64,
    /// The array's number and the member's index.
    pub member_of: Option<(u64, u32)>,
    pub name: &'a str,
    pub user: &'a str,
    pub host: &'a str,
}

impl Patterns<'_> {
    /// Fails with the cause if `pattern` has one that is unknown.
    pub(crate) fn expand(&self, pattern: &str) -> Result<String, String> {
        let (array_number, index) = self.member_of.unwrap_or((self.number, 0));
        replace_patterns(pattern, |found| {
            let width = found.width();
            Ok(match found.letter {
                Some('%') => "%".to_owned(),
                Some('j') if found.digits.is_empty() => self.id.to_string(),
                Some('j' | 'J') => format!("{:0width$}", self.number),
                Some('A') => format!("{array_number:0width$}"),
                Some('a') => format!("{index:0width$}"),
                // A name must not lead into another folder.
                Some('x') => self.name.replace('/', "_"),
                Some('u') => self.user.to_owned(),
                Some('N') => self.host.to_owned(),
                _ => {
                    return Err(format!(
                        "{:.24?} in {pattern:.200?} is no pattern; there are %j, %J, %A, %a, %x, %u and %N, and %% is a percent sign",
                        found.as_written()
                    ));
                }
            })
        })
    }

    pub(crate) fn check(pattern: &str) -> Result<(), String> {
        let id = AllocationId::lowest();
        Patterns { id: &id, number: 0, member_of: None, name: "", user: "", host: "" }.expand(pattern).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pattern_is_replaced_once_and_numbers_take_a_width() {
        let id = "sweep-3".parse().unwrap();
        let member =
            Patterns { id: &id, number: 45, member_of: Some((41, 3)), name: "a/%j", user: "ada", host: "gpu1" };
        assert_eq!(member.expand("%j %J %A_%a %x %u@%N 5%%j").unwrap(), "sweep-3 45 41_3 a_%j ada@gpu1 5%j");
        assert_eq!(member.expand("%4j %3a %99A %4u").unwrap(), "0045 003 0000000041 ada");
        assert_eq!(Patterns { member_of: None, ..member }.expand("%A_%a").unwrap(), "45_0");
    }

    #[test]
    fn an_unknown_pattern_is_named() {
        for (pattern, named) in [("out-%q.log", "\"%q\""), ("50%", "\"%\""), ("%12é", "\"%12é\"")] {
            assert!(Patterns::check(pattern).unwrap_err().starts_with(named), "{pattern}");
        }
    }
}
