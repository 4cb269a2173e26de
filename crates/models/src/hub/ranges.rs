//! Reading the start of a file on the hub.

use std::io::{self, Cursor, Read};

use super::client::{Client, Remote};
use crate::Result;

// A request asks for as much as all those before it, within these bounds.
const LEAST_RANGE: u64 = 1 << 16;
const MOST_RANGE: u64 = 1 << 23;

/// A file on the hub, fetched only as far as it is read.
pub struct Ranges<'a> {
    client: &'a Client<'a>,
    remote: Remote,
    /// Of the first byte that is not fetched.
    offset: u64,
    buffer: Cursor<Vec<u8>>,
}

impl<'a> Ranges<'a> {
    pub fn open(client: &'a Client<'a>, commit: &str, file: &str) -> Result<Self> {
        Ok(Self { client, remote: client.describe(commit, file)?, offset: 0, buffer: Cursor::default() })
    }

    /// Of the whole file, or the most that there can be if the hub does not say.
    pub fn length(&self) -> u64 {
        self.remote.size.unwrap_or(u64::MAX)
    }

    fn fetch(&mut self) -> Result<()> {
        let end = self.offset + self.offset.clamp(LEAST_RANGE, MOST_RANGE);
        let end = self.remote.size.map_or(end, |size| size.min(end));
        if self.offset >= end {
            self.buffer = Cursor::default();
            return Ok(());
        }
        let mut bytes = Vec::new();
        for failures in 1.. {
            let (start, body) = self.client.read(&self.remote, self.offset, Some(end))?;
            bytes.clear();
            let Err(error) = body.take(end - start).read_to_end(&mut bytes) else {
                bytes.drain(..bytes.len().min((self.offset - start) as usize));
                break;
            };
            let problem = format!("a header was cut off ({error})");
            if !self.client.transport.pause(failures, &problem) {
                return Err(self.client.failed(format!("{problem}; run the command again")));
            }
        }
        self.offset += bytes.len() as u64;
        self.buffer = Cursor::new(bytes);
        Ok(())
    }
}

impl Read for Ranges<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.buffer.position() == self.buffer.get_ref().len() as u64 {
            self.fetch().map_err(io::Error::other)?;
        }
        self.buffer.read(out)
    }
}
