//! Reads a text file that a user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

const MOST_MIB: u64 = 16;

/// Takes UTF-8, or the UTF-16 with a byte order mark that Windows PowerShell's `>` writes.
pub fn read(path: &Path) -> Result<String, String> {
    let (mut bytes, most) = (Vec::new(), MOST_MIB << 20);
    let read = File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > most {
        return Err(format!("the file is larger than {MOST_MIB} MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => Err(format!("the file is not {} text", encoding.name())),
    }
}
