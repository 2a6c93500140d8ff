use std::ops::Range;

use super::*;
use crate::process::launch::exit_file::ExitFile;

const MIB: u64 = 1 << 20;
const LINE_BYTES: u64 = 16;

/// A launch whose supervisor lives as long as the exit file is kept.
fn launch_in(state: &Path, id: &str) -> (PathBuf, ExitFile) {
    let folder = state.join("launched").join(id).join("1");
    fs::create_dir_all(&folder).unwrap();
    let exit_file = ExitFile::prepare(&folder).unwrap();
    exit_file.mark_as_started().unwrap();
    (folder, exit_file)
}

/// Each line names its own offset, so any part tells where it is from.
fn lines(numbers: Range<u64>) -> Vec<u8> {
    numbers.flat_map(|number| format!("{number:015}\n").into_bytes()).collect()
}

fn rest_of(reader: &mut Reader) -> Vec<u8> {
    std::iter::from_fn(|| Some(reader.next_chunk().unwrap()).filter(|chunk| !chunk.is_empty())).flatten().collect()
}

fn text_from(folder: &Path, offset: u64) -> Vec<u8> {
    rest_of(&mut Reader::once(folder.to_owned(), Stream::Stderr, offset, true).unwrap())
}

fn bytes_on_disk(folder: &Path) -> u64 {
    pieces(folder, Stream::Stderr).unwrap().iter().map(|piece| piece.bytes).sum()
}

/// Runs a command of this user's that writes so much, with a budget of 4 MiB.
fn run(state: &Path, id: &str, uid: u32, bytes: u64) -> (PathBuf, ExitFile) {
    let (folder, exit_file) = launch_in(state, id);
    let budget = Budget::new(&folder, &folder, uid, 4 * MIB);
    Writer::new(&folder, Stream::Stderr, 1024 * MIB, &budget).write(&lines(0..bytes / LINE_BYTES));
    budget.close().unwrap();
    (folder, exit_file)
}

#[test]
fn a_log_keeps_its_start_and_its_end_and_counts_what_is_missing() {
    for count in [MIB / LINE_BYTES + 1, 100_000, 333_333] {
        let state = tempfile::tempdir().unwrap();
        let (folder, _supervisor) = launch_in(state.path(), "a");
        let (budget, written) = (Budget::new(&folder, &folder, 1, u64::MAX), lines(0..count));
        Writer::new(&folder, Stream::Stderr, MIB, &budget).write(&written);
        let text = String::from_utf8(text_from(&folder, 0)).unwrap();
        let (start, rest) = text.split_once("\ngpufence: ").unwrap();
        let (line, end) = rest.split_once('\n').unwrap();
        assert!(written.starts_with(start.as_bytes()) && written.ends_with(end.as_bytes()));
        assert!(line.starts_with(&format!("{} bytes are missing", written.len() - start.len() - end.len())), "{line}");
        assert!(start.len() > 500_000 && end.len() > 250_000 && bytes_on_disk(&folder) <= MIB);
        for offset in [7, start.len(), start.len() + 5, text.len() - end.len(), text.len() - 9, text.len()] {
            assert_eq!(text_from(&folder, offset as u64), text.as_bytes()[offset..], "from {offset}");
        }
    }
}

#[test]
fn a_follower_who_keeps_up_misses_nothing_and_can_resume() {
    let state = tempfile::tempdir().unwrap();
    let (folder, _supervisor) = launch_in(state.path(), "a");
    let budget = Budget::new(&folder, &folder, 1, u64::MAX);
    let (mut writer, mut seen) = (Writer::new(&folder, Stream::Stderr, MIB, &budget), Vec::new());
    for step in 0..50 {
        writer.write(&lines(step * 5000..(step + 1) * 5000));
        seen.extend(rest_of(&mut Reader::following(folder.clone(), Stream::Stderr, seen.len() as u64)));
    }
    assert!(seen == lines(0..250_000));
}

#[test]
fn the_agents_last_line_stays_whatever_the_command_writes_after_it() {
    let state = tempfile::tempdir().unwrap();
    let (folder, _supervisor) = launch_in(state.path(), "a");
    let budget = Budget::new(&folder, &folder, 1, u64::MAX);
    let mut writer = Writer::new(&folder, Stream::Stderr, MIB, &budget);
    writer.write(&lines(0..100_000));
    add_line(&folder, "gpufence: time is up\n").unwrap();
    assert!(text_from(&folder, 0).ends_with(b"99999\ngpufence: time is up\n"));
    writer.write(&lines(0..100_000));
    assert_eq!(String::from_utf8(text_from(&folder, 0)).unwrap().matches("gpufence: time is up\n").count(), 1);
}

#[test]
fn the_oldest_ended_logs_make_room_and_no_running_or_other_users_log_does() {
    let state = tempfile::tempdir().unwrap();
    let others = run(state.path(), "others", 2, MIB).0;
    let (running, _supervisor) = run(state.path(), "running", 1, MIB);
    let ended = ["a", "b", "c", "d"].map(|id| run(state.path(), id, 1, MIB).0);
    assert_eq!(ended.each_ref().map(|folder| were_removed(folder)), [true, true, false, false]);
    assert_eq!([&others, &running, &ended[1], &ended[2]].map(|folder| bytes_on_disk(folder)), [MIB, MIB, 0, MIB]);
}

#[test]
fn running_commands_stay_within_the_budget_and_each_keeps_its_end() {
    let state = tempfile::tempdir().unwrap();
    let running = ["a", "b", "c"].map(|id| run(state.path(), id, 1, 6 * MIB));
    assert!(running.iter().map(|(folder, _)| bytes_on_disk(folder)).sum::<u64>() <= 4 * MIB + 2 * (128 << 10));
    for (folder, _) in &running {
        let (text, count) = (text_from(folder, 0), 6 * MIB / LINE_BYTES);
        assert!(text.starts_with(&lines(0..1000)) && text.ends_with(&lines(count - 1000..count)));
    }
}

#[test]
fn room_comes_back_with_a_removed_folder_and_a_lost_account_is_counted_anew() {
    let state = tempfile::tempdir().unwrap();
    let [kept, pruned] = ["kept", "pruned"].map(|id| run(state.path(), id, 1, 3 * MIB / 2).0);
    crate::process::launch::remove_folder(&pruned).unwrap();
    run(state.path(), "next", 1, 3 * MIB / 2);
    assert!(!were_removed(&kept));
    fs::write(state.path().join("launched/.budgets/1/account"), "").unwrap();
    run(state.path(), "last", 1, 3 * MIB / 2);
    assert!(were_removed(&kept));
}
