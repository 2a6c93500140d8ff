//! The notice of a job's end: what it says, and the command that delivers it.
//!
//! It runs in an allocation of its own, with no GPU. So it has a fence, a time limit and logs, and starts only once.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{AllocationId, Code, Job, JobEnd, Launch, Notice, Outcome, Record, Refusal, words};

pub(crate) const NOTICE_TIME_LIMIT: Duration = Duration::from_secs(60);
const MAX_COMMAND_BYTES: usize = 64 << 10;
const MAX_ADDRESS_BYTES: usize = 512;

/// Its arguments are the job's folder, the command, the message, and then the addresses. None is ever read as code,
/// but for the command. A failure of one half does not keep the other from being tried. If the folder has gone, an
/// empty one stands in for it.
const DELIVER: &str = r#"folder=$1 command=$2 message=$3 status=0
shift 3
if [ $# -gt 0 ]; then
    printf %s "$message" | PATH=$PATH:/usr/sbin:/usr/lib sendmail -i -- "$@" || status=$?
fi
if [ -n "$command" ]; then
    spare=
    cd "$folder" || { spare=$(mktemp -d) && cd "$spare"; } && /bin/sh -c "$command" || status=$?
    [ -z "$spare" ] || rm -rf "$spare"
fi
exit $status"#;

/// How far the notice of an ended job has come. Each id is that of the allocation which runs it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum NoticeProgress {
    Due,
    Started(AllocationId),
    Sent(AllocationId),
    Failed(AllocationId, String),
}

/// What a notice tells.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct News {
    pub job: AllocationId,
    pub number: u64,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    /// One line.
    pub summary: String,
}

impl News {
    pub(crate) fn of(job: &Job, end: JobEnd) -> Self {
        let outcome = end.outcome.unwrap_or(Outcome::Unknown);
        let name = job.template.request.name.as_ref().map(|name| format!(" ({})", words::for_terminal(name)));
        let what = if job.is_array() {
            let counts = job.outcomes.iter().map(|(outcome, count)| format!("{count} {}", outcome.in_words()));
            format!("has ended: {}", Vec::from_iter(counts).join(", "))
        } else {
            let code = end.exit_code.filter(|_| outcome == Outcome::Failed);
            let code = code.map(|code| format!(", with exit code {code}")).unwrap_or_default();
            match job.members.get(&0).map_or(1, |member| member.attempts.len()) {
                1 => format!("has ended: {}{code}", outcome.in_words()),
                attempts => format!("has ended after {attempts} attempts: {}{code}", outcome.in_words()),
            }
        };
        let kind = if job.is_array() { "array" } else { "job" };
        let summary = format!("The {kind} {}{} {what}.", job.id(), name.unwrap_or_default());
        Self { job: job.id().clone(), number: job.number(), outcome, exit_code: end.exit_code, summary }
    }

    /// From the launch of its job.
    pub(super) fn launch(&self, of_job: Launch, host: &str) -> Launch {
        let notice = of_job.notice.clone().unwrap_or_default();
        let addresses = Vec::from_iter(notice.addresses().map(str::to_owned));
        let message = format!(
            "To: {}\nSubject: {}\nAuto-Submitted: auto-generated\nMIME-Version: 1.0\n\
             Content-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: 8bit\n\n\
             {}\n\nFor more, on {host}: gpufence show {}\n",
            addresses.join(", "),
            header_text(&format!("[{host}] {}", self.summary)),
            self.summary,
            self.job
        );
        let folder = of_job.workdir.unwrap_or_else(|| "/".into());
        let mut command = Vec::from(["/bin/sh", "-c", DELIVER, "gpufence-notice"].map(str::to_owned));
        command.extend([folder, notice.command.unwrap_or_default(), message].into_iter().chain(addresses));
        let mut env = of_job.env;
        env.insert("GPUFENCE_OUTCOME".into(), self.outcome.in_words().replace(' ', "_"));
        env.insert("GPUFENCE_EXIT_CODE".into(), self.exit_code.map(|code| code.to_string()).unwrap_or_default());
        env.insert("GPUFENCE_SUMMARY".into(), self.summary.clone());
        let (workdir, files) = (Some("/".into()), Default::default());
        Launch { command, env, workdir, files, output: None, error: None, script: None, required_file: None, ..of_job }
    }
}

/// As it is if no mail program would read anything into it, and else as the encoded words of RFC 2047.
fn header_text(text: &str) -> String {
    const BYTES_PER_WORD: usize = 39;
    if text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) && !text.contains("=?") {
        return text.to_owned();
    }
    let (mut encoded, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let (word, later) = rest.split_at(rest.floor_char_boundary(BYTES_PER_WORD));
        encoded.push(format!("=?utf-8?B?{}?=", BASE64_STANDARD.encode(word)));
        rest = later;
    }
    encoded.join("\n ")
}

impl Notice {
    fn addresses(&self) -> impl Iterator<Item = &str> {
        self.mail.iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    pub(super) fn check(&self) -> Result<(), Refusal> {
        let invalid = |detail: String| Err(Code::InvalidRequest.because(detail));
        // `sendmail` takes other text for an option, a file or a program.
        let is_address = |text: &str| {
            text.starts_with(char::is_alphanumeric)
                && text.chars().all(|c| c.is_alphanumeric() || "@.+-_='".contains(c))
        };
        if self.command.is_none() && self.mail.is_none() {
            return invalid("a notice needs a command or a mail address".into());
        }
        if let Some(command) = &self.command
            && (command.trim().is_empty() || command.len() > MAX_COMMAND_BYTES || command.contains('\0'))
        {
            return invalid(format!("a notice's command must have 1 to {MAX_COMMAND_BYTES} bytes, and no NUL"));
        }
        if self.mail.as_ref().is_some_and(|list| list.len() > MAX_ADDRESS_BYTES) {
            return invalid(format!("the mail addresses have more than {MAX_ADDRESS_BYTES} bytes together"));
        }
        match self.addresses().find(|address| !is_address(address)) {
            Some(address) => invalid(format!("{address:?} is no mail address; write one as in ada@example.org")),
            None => Ok(()),
        }
    }
}

impl Record {
    /// `None` unless it is there to run a notice.
    pub(crate) fn news(&self) -> Option<&News> {
        self.attempt.as_ref()?.news.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_is_not_plain_text_is_encoded_in_short_lines() {
        assert_eq!(header_text("The job a has ended."), "The job a has ended.");
        for text in ["=?utf-8?B?eA==?=", "a\nBcc: b", &"тренировка".repeat(6)] {
            let decode = |line: &str| {
                assert!(line.len() < 68, "{line}");
                let inner = line.strip_prefix("=?utf-8?B?").unwrap().strip_suffix("?=").unwrap();
                String::from_utf8(BASE64_STANDARD.decode(inner).unwrap()).unwrap()
            };
            assert_eq!(String::from_iter(header_text(text).split("\n ").map(decode)), text);
        }
    }

    #[test]
    fn an_address_cannot_be_an_option_a_file_or_a_program() {
        let check = |mail: &str| Notice { mail: Some(mail.into()), ..Notice::default() }.check();
        assert_eq!(check("ada, o'neil+gpu@example.org"), Ok(()));
        for mail in ["", "-C/tmp/x", "|id", "/tmp/x", "a@b\nBcc: c", "a b", "a,"] {
            assert!(check(mail).unwrap_err().detail.contains("no mail address"), "{mail:?}");
        }
    }
}
