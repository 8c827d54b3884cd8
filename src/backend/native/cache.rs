//! Compiled code on disk. Whatever goes wrong with it costs a recompile and nothing else.
//!
//! Its contents are executed, so a folder or file that another user could have written is ignored.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::error::Result;

/// Far more than any compiled kernel.
const LARGEST_ENTRY: u64 = 64 << 20;

pub(crate) struct KernelCache {
    folder: Option<PathBuf>,
}

impl KernelCache {
    /// In `KVROPE_CACHE_DIR`, or else the user's cache folder. An empty value switches it off.
    pub fn from_environment() -> Self {
        Self::in_folder(match std::env::var_os("KVROPE_CACHE_DIR") {
            Some(folder) => (!folder.is_empty()).then(|| folder.into()),
            None => dirs::cache_dir().map(|folder| folder.join("kvrope")),
        })
    }

    fn in_folder(folder: Option<PathBuf>) -> Self {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let usable = |folder: &PathBuf| {
            builder.recursive(true).create(folder).is_ok()
                && fs::metadata(folder).is_ok_and(is_private)
        };
        Self { folder: folder.filter(usable) }
    }

    /// The entry for `key`, whose parts are all that the result of `build` depends on.
    pub fn get_or_build(
        &self,
        key: &[&str],
        build: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let mut hasher = Sha256::new();
        for part in key {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        let name = format!("{:x}", hasher.finalize());
        if let Some(code) = self.load(&name) {
            return Ok(code);
        }
        let code = build()?;
        self.store(&name, &code);
        Ok(code)
    }

    /// An entry is a checksum, then the code.
    fn load(&self, name: &str) -> Option<Vec<u8>> {
        let file = File::open(self.folder.as_ref()?.join(name)).ok()?;
        file.metadata().is_ok_and(is_private).then_some(())?;
        let mut entry = Vec::new();
        file.take(LARGEST_ENTRY).read_to_end(&mut entry).ok()?;
        let (stored, code) = entry.split_first_chunk()?;
        (*stored == checksum(name, code)).then(|| code.to_vec())
    }

    /// Publishes by rename, so that readers see a whole entry or none.
    fn store(&self, name: &str, code: &[u8]) -> Option<File> {
        let folder = self.folder.as_ref()?;
        let mut file = tempfile::NamedTempFile::new_in(folder).ok()?;
        file.write_all(&[&checksum(name, code), code].concat()).ok()?;
        file.persist(folder.join(name)).ok()
    }
}

fn checksum(name: &str, code: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(name).chain_update(code).finalize().into()
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "std can't tell the user's id")]
fn is_private(metadata: fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: `geteuid` has no preconditions and can't fail.
    metadata.uid() == unsafe { libc::geteuid() } && metadata.mode() & 0o022 == 0
}

/// Elsewhere the user's cache folder is private by inheritance.
#[cfg(not(unix))]
fn is_private(_: fs::Metadata) -> bool {
    true
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// Whether the cache in `folder` had to build the entry. The result must be right either way.
    fn builds(folder: &Path, key: &[&str]) -> bool {
        let (expected, mut built) = (key.concat().repeat(1000).into_bytes(), false);
        let code = KernelCache::in_folder(Some(folder.into())).get_or_build(key, || {
            built = true;
            Ok(expected.clone())
        });
        assert_eq!(code.unwrap(), expected);
        built
    }

    fn only_entry(folder: &Path) -> PathBuf {
        let entries: Vec<_> =
            fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(entries.len(), 1, "{entries:?}");
        entries[0].clone()
    }

    #[test]
    fn builds_once_for_each_key() {
        let folder = tempfile::tempdir().unwrap();
        assert!(builds(folder.path(), &["ab", "c"]));
        assert!(!builds(folder.path(), &["ab", "c"]));
        assert!(builds(folder.path(), &["a", "bc"]));
    }

    #[test]
    fn a_corrupt_entry_costs_one_build() {
        let folder = tempfile::tempdir().unwrap();
        builds(folder.path(), &["key"]);
        let path = only_entry(folder.path());
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[100] ^= 1;
        for damaged in [&[][..], &whole[..40], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert!(builds(folder.path(), &["key"]));
            assert!(!builds(folder.path(), &["key"]));
        }
    }

    #[test]
    fn a_cache_that_cannot_be_written_only_builds_again() {
        let folder = tempfile::tempdir().unwrap();
        builds(folder.path(), &["key"]);
        let path = only_entry(folder.path());
        // Permissions don't stop root, but neither a file nor a folder can stand in for the other.
        assert!(builds(&path.join("below"), &["key"]));
        fs::remove_file(&path).unwrap();
        fs::create_dir(&path).unwrap();
        assert!(builds(folder.path(), &["key"]) && builds(folder.path(), &["key"]));
        assert_eq!(only_entry(folder.path()), path);
    }

    #[test]
    fn concurrent_writers_leave_one_whole_entry() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| builds(folder.path(), &["key"]));
            }
        });
        only_entry(folder.path());
        assert!(!builds(folder.path(), &["key"]));
    }

    #[cfg(unix)]
    #[test]
    fn what_others_can_write_is_not_trusted() {
        use std::os::unix::fs::PermissionsExt;
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("kvrope");
        builds(&folder, &["key"]);
        assert_eq!(fs::metadata(&folder).unwrap().permissions().mode() & 0o077, 0);
        for path in [only_entry(&folder), folder.clone()] {
            assert!(!builds(&folder, &["key"]));
            fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
            assert!(builds(&folder, &["key"]));
        }
    }
}
