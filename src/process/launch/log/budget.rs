//! The room that one user's logs have together.
//!
//! Supervisors keep the account themselves, since they write faster than the agent could follow, and also while it is
//! down. It is a folder, `launched/.budgets/UID`:
//!
//! | File | Is |
//! |---|---|
//! | `account` | The sum of all charges. Whoever changes the folder or a charge locks it. |
//! | `1`, `2`, … | A queue of links to the launch folders that have logs, in the order in which their commands ended. |
//!
//! `launched/.budgets/all-counted` says that the logs of earlier releases have been added.
//!
//! Each of those launch folders has a file `charge`. To make room takes one step for each log that goes, and one for each
//! command that still runs, however many have ended.

use std::cell::Cell;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::statvfs::statvfs;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::Stream;
use crate::process::launch::exit_file;

/// From a launch's folder. No id starts with a dot.
const BUDGETS: &str = "../../.budgets";
const CHARGE: &str = "charge";
/// From the state folder.
const ALL_COUNTED: &str = "launched/.budgets/all-counted";
/// Each is overwritten in place, which needs no room on the disk.
const RECORD_BYTES: usize = 128;
/// Logs leave a tenth of the disk to the store, or this much if that is less.
const MOST_KEPT_FREE: u64 = 1 << 30;
/// A supervisor that has the lock may be stopped with its job, so nobody waits for it for good.
const SUPERVISORS_PATIENCE: Duration = Duration::from_secs(10);
const AGENTS_PATIENCE: Duration = Duration::from_millis(100);
const LOCK_PAUSE: Duration = Duration::from_micros(200);

/// One running command's way to its owner's budget.
pub(in crate::process::launch) struct Budget<'a> {
    /// The launch's folder, as it is reached now.
    folder: &'a Path,
    /// The same from the account's folder.
    link: PathBuf,
    uid: u32,
    max_bytes: u64,
    has_taken: Cell<bool>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Charge {
    uid: u32,
    bytes: u64,
    /// Its link in the queue.
    place: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Totals {
    bytes: u64,
    first_place: u64,
    next_place: u64,
}

/// A user's account, locked.
struct Account {
    folder: PathBuf,
    file: File,
    totals: Totals,
}

impl<'a> Budget<'a> {
    /// `folder` leads to the launch's folder, which was made as `made_as`.
    pub(in crate::process::launch) fn new(folder: &'a Path, made_as: &Path, uid: u32, max_bytes: u64) -> Self {
        Self { folder, link: link_to(made_as), uid, max_bytes, has_taken: Cell::new(false) }
    }

    /// Takes room, from the user's oldest logs if need be. What `is_owed` is given even if there is none.
    pub(super) fn take(&self, bytes: u64, is_owed: bool) -> bool {
        let take = || -> io::Result<bool> {
            let mut account = Account::lock(self.folder, self.uid, SUPERVISORS_PATIENCE)?;
            // On a disk that is nearly full, each user may keep what they have.
            let most = if disk_has_room(self.folder, bytes) {
                self.max_bytes
            } else {
                self.max_bytes.min(account.totals.bytes)
            };
            account.shrink_to(most.saturating_sub(bytes))?;
            let is_given = is_owed || account.totals.bytes + bytes <= most;
            if is_given {
                let charge = match read_charge(self.folder) {
                    Some(charge) => charge,
                    None => Charge { uid: self.uid, bytes: 0, place: account.enqueue(&self.link)? },
                };
                write_charge(self.folder, Charge { bytes: charge.bytes + bytes, ..charge })?;
                account.totals.bytes += bytes;
                self.has_taken.set(true);
            }
            account.save().map(|()| is_given)
        };
        take().unwrap_or(is_owed)
    }

    /// The command has ended, so its logs are the user's newest.
    pub(in crate::process::launch) fn close(&self) -> io::Result<()> {
        if !self.has_taken.get() {
            return Ok(());
        }
        let mut account = Account::lock(self.folder, self.uid, SUPERVISORS_PATIENCE)?;
        if let Some(charge) = read_charge(self.folder).filter(|charge| charge.place + 1 != account.totals.next_place) {
            account.move_to_back(charge)?;
        }
        account.save()
    }
}

/// Takes a launch's logs out of its owner's account, before its folder is removed.
pub(in crate::process::launch) fn give_back(folder: &Path) -> io::Result<()> {
    let Some(charge) = read_charge(folder) else { return Ok(()) };
    let mut account = Account::lock(folder, charge.uid, AGENTS_PATIENCE)?;
    // A supervisor may have removed the logs meanwhile.
    if let Some(charge) = read_charge(folder) {
        account.discharge(folder, charge)?;
    }
    account.save()
}

/// The launch folders of earlier releases that are in no account. `None` if there is no need to look.
pub(crate) fn uncounted(state_dir: &Path) -> Option<Vec<PathBuf>> {
    let of_ids = fs::read_dir(state_dir.join("launched")).ok().filter(|_| !state_dir.join(ALL_COUNTED).exists())?;
    let folders = of_ids.flatten().flat_map(|of_id| fs::read_dir(of_id.path())).flatten().flatten().map(|it| it.path());
    Some(folders.filter(|folder| exit_file::is_from_earlier_release(folder) && read_charge(folder).is_none()).collect())
}

/// Adds the logs of a command that has ended to a user's account, unless they are in one.
pub(crate) fn count(folder: &Path, uid: u32) -> io::Result<()> {
    let pieces = [super::pieces(folder, Stream::Stdout)?, super::pieces(folder, Stream::Stderr)?].concat();
    let bytes = pieces.iter().map(|piece| piece.bytes).sum();
    if bytes == 0 || read_charge(folder).is_some() {
        return Ok(());
    }
    let mut account = Account::lock(folder, uid, SUPERVISORS_PATIENCE)?;
    let place = account.enqueue(&link_to(folder))?;
    write_charge(folder, Charge { uid, bytes, place })?;
    account.totals.bytes += bytes;
    account.save()
}

pub(crate) fn note_all_counted(state_dir: &Path) -> io::Result<()> {
    let mark = state_dir.join(ALL_COUNTED);
    DirBuilder::new().recursive(true).mode(0o700).create(mark.with_file_name(""))?;
    File::create(mark).map(drop)
}

/// The way to a launch's folder from an account's.
fn link_to(folder: &Path) -> PathBuf {
    let name = folder.ancestors().nth(2).and_then(|top| folder.strip_prefix(top).ok()).unwrap_or(folder);
    Path::new("../..").join(name)
}

impl Account {
    fn lock(launch_folder: &Path, uid: u32, patience: Duration) -> io::Result<Self> {
        let folder = launch_folder.join(BUDGETS).join(uid.to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let file = open_record(&folder.join("account"))?;
        let began = Instant::now();
        while let Err(error) = file.try_lock() {
            if began.elapsed() > patience {
                return Err(error.into());
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        let saved = read_record::<Totals>(&file);
        let mut account = Self { folder, file, totals: Totals::default() };
        // Nothing here is synced, so after a power cut the totals may be gone, or behind the queue.
        match saved.filter(|totals| !account.link(totals.next_place).is_symlink()) {
            Some(totals) => account.totals = totals,
            None => account.count_anew()?,
        }
        Ok(account)
    }

    fn count_anew(&mut self) -> io::Result<()> {
        let names = fs::read_dir(&self.folder)?.flatten().map(|entry| entry.file_name());
        let places: Vec<u64> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        self.totals = Totals {
            bytes: places.iter().filter_map(|place| self.charge_at(*place)).map(|charge| charge.bytes).sum(),
            first_place: places.iter().copied().min().unwrap_or(0),
            next_place: places.iter().max().map_or(0, |last| last + 1),
        };
        Ok(())
    }

    fn link(&self, place: u64) -> PathBuf {
        self.folder.join(place.to_string())
    }

    fn charge_at(&self, place: u64) -> Option<Charge> {
        read_charge(&self.link(place)).map(|charge| Charge { place, ..charge })
    }

    fn enqueue(&mut self, target: &Path) -> io::Result<u64> {
        symlink(target, self.link(self.totals.next_place))?;
        self.totals.next_place += 1;
        Ok(self.totals.next_place - 1)
    }

    fn move_to_back(&mut self, charge: Charge) -> io::Result<()> {
        let place = self.totals.next_place;
        fs::rename(self.link(charge.place), self.link(place))?;
        self.totals.next_place += 1;
        write_charge(&self.link(place), Charge { place, ..charge })
    }

    fn discharge(&mut self, launch_folder: &Path, charge: Charge) -> io::Result<()> {
        fs::remove_file(launch_folder.join(CHARGE))?;
        let _ = fs::remove_file(self.link(charge.place));
        self.totals.bytes = self.totals.bytes.saturating_sub(charge.bytes);
        Ok(())
    }

    /// Removes the logs of ended commands, the oldest first, until the rest take no more than `most`.
    fn shrink_to(&mut self, most: u64) -> io::Result<()> {
        let (mut place, mut running_bytes) = (self.totals.first_place, 0);
        let end = self.totals.next_place;
        while self.totals.bytes > most && place < end {
            let link = self.link(place);
            match self.charge_at(place) {
                Some(charge) if exit_file::has_supervisor(&link) => {
                    running_bytes += charge.bytes;
                    self.move_to_back(charge)?;
                }
                Some(charge) => {
                    super::remove(&link)?;
                    self.discharge(&link, charge)?;
                }
                None => drop(fs::remove_file(&link)),
            }
            place += 1;
        }
        if place == end {
            // It has seen every charge. The sum was too high if somebody has removed a folder by hand.
            self.totals.bytes = running_bytes;
        }
        Ok(())
    }

    fn save(mut self) -> io::Result<()> {
        while self.totals.first_place < self.totals.next_place && !self.link(self.totals.first_place).is_symlink() {
            self.totals.first_place += 1;
        }
        write_record(&self.file, &self.totals)
    }
}

fn disk_has_room(folder: &Path, bytes: u64) -> bool {
    let Ok(disk) = statvfs(folder) else { return false };
    let (size, free) = (disk.blocks() * disk.fragment_size(), disk.blocks_available() * disk.fragment_size());
    // A tmpfs without a limit has a size of 0.
    size == 0 || free >= bytes + bytes_kept_free(size)
}

/// What logs leave to the store on a disk of this size.
pub(crate) fn bytes_kept_free(disk_bytes: u64) -> u64 {
    (disk_bytes / 10).min(MOST_KEPT_FREE)
}

fn read_charge(launch_folder: &Path) -> Option<Charge> {
    read_record(&File::open(launch_folder.join(CHARGE)).ok()?)
}

fn write_charge(launch_folder: &Path, charge: Charge) -> io::Result<()> {
    write_record(&open_record(&launch_folder.join(CHARGE))?, &charge)
}

fn open_record(file: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(file)
}

fn read_record<T: DeserializeOwned>(file: &File) -> Option<T> {
    let mut text = [0; RECORD_BYTES];
    file.read_exact_at(&mut text, 0).ok()?;
    serde_json::from_slice(&text).ok()
}

fn write_record(file: &File, record: &impl Serialize) -> io::Result<()> {
    file.write_all_at(format!("{:<RECORD_BYTES$}", serde_json::to_string(record)?).as_bytes(), 0)
}
