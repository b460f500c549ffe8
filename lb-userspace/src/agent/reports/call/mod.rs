//! The client's side of one streaming gRPC call, alone on its HTTP/2 connection (RFC 9113).
//! Bytes go in and come out; the socket is the caller's.
//!
//! A balancer holds one of these for each backend. hyper and tonic keep some 45 KiB of buffers
//! for a connection, which is 450 MiB at 10,000 backends. Between messages this keeps none.

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut};
use loona_hpack::{Decoder, Encoder};
use percent_encoding::percent_decode;
use prost::Message;

pub struct Call {
    largest_message: usize,
    /// Frames that have not been looked at, of which the last may be incomplete.
    input: Vec<u8>,
    /// What DATA frames have brought of the next messages.
    messages: Vec<u8>,
    /// Our messages, while they wait for room in the server's windows.
    unsent: Vec<u8>,
    output: Vec<u8>,
    /// What we may still send, by stream number: the connection's and the call's.
    windows: [i64; 2],
    initial_window: i64,
    /// What the server has used of our windows.
    received: u32,
    is_answered: bool,
}

impl Call {
    /// `path` is `/package.Service/Method`.
    pub fn open(path: &str, largest_message: usize) -> Self {
        let mut call = Self {
            largest_message,
            input: Vec::new(),
            messages: Vec::new(),
            unsent: Vec::new(),
            output: PREFACE.into(),
            windows: [FIRST_WINDOW.into(); 2],
            initial_window: FIRST_WINDOW.into(),
            received: 0,
            is_answered: false,
        };
        // With no table of headers, each block can be decoded, or skipped, by itself.
        let mut settings = Vec::new();
        for (id, value) in [(HEADER_TABLE_SIZE, 0), (ENABLE_PUSH, 0), (INITIAL_WINDOW, WINDOW)] {
            settings.put_u16(id);
            settings.put_u32(value);
        }
        call.emit(SETTINGS, 0, CONNECTION, &settings);
        call.emit(WINDOW_UPDATE, 0, CONNECTION, &(WINDOW - FIRST_WINDOW).to_be_bytes());
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", "agent"),
            (":path", path),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ];
        let headers = headers.map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        call.emit(HEADERS, END_HEADERS, STREAM, &Encoder::new().encode(headers));
        call
    }

    pub fn send(&mut self, message: &impl Message) {
        let bytes = message.encode_to_vec();
        self.unsent.put_u8(UNCOMPRESSED);
        self.unsent.put_u32(bytes.len() as u32);
        self.unsent.extend(bytes);
        self.send_what_fits();
    }

    /// No message waits for the server to make room.
    pub fn has_sent_all(&self) -> bool {
        self.unsent.is_empty()
    }

    /// The server has accepted the call.
    pub fn is_answered(&self) -> bool {
        self.is_answered
    }

    /// What to write to the socket. Reading on while some is left would let it pile up.
    pub fn output(&self) -> &[u8] {
        &self.output
    }

    pub fn note_written(&mut self, length: usize) {
        consume(&mut self.output, length);
    }

    /// Takes what was read from the socket.
    pub fn receive(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    /// `None` until more is received. The end of the call is an error, which gives its reason.
    pub fn next_message<M: Message + Default>(&mut self) -> Result<Option<M>> {
        loop {
            if let Some(message) = self.take_message()? {
                return Ok(Some(message));
            }
            let Some(&[a, b, c, kind, flags, stream @ ..]) = self.input.first_chunk::<HEADER>()
            else {
                return Ok(None);
            };
            let length = u32::from_be_bytes([0, a, b, c]) as usize;
            ensure!(length <= LARGEST_FRAME, MALFORMED);
            let Some(payload) = self.input.get(HEADER..HEADER + length).map(<[u8]>::to_vec) else {
                return Ok(None);
            };
            consume(&mut self.input, HEADER + length);
            self.take_frame(kind, flags, u32::from_be_bytes(stream) & NOT_RESERVED, &payload)?;
            self.send_what_fits();
        }
    }

    fn take_message<M: Message + Default>(&mut self) -> Result<Option<M>> {
        let Some((&[compression, length @ ..], rest)) = self.messages.split_first_chunk::<PREFIX>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        ensure!(compression == UNCOMPRESSED, MALFORMED);
        ensure!(length <= self.largest_message, "a message of {length} bytes is too long");
        let Some(bytes) = rest.get(..length) else { return Ok(None) };
        let message = M::decode(bytes)?;
        consume(&mut self.messages, PREFIX + length);
        Ok(Some(message))
    }

    fn take_frame(&mut self, kind: u8, flags: u8, stream: u32, mut payload: &[u8]) -> Result<()> {
        match (kind, stream) {
            (HEADERS, STREAM) if flags & END_STREAM != 0 => {
                return Err(reason_in(without_padding(flags, payload)?));
            }
            (HEADERS, STREAM) => self.is_answered = true,
            (DATA, STREAM) => {
                ensure!(self.is_answered && flags & END_STREAM == 0, MALFORMED);
                self.messages.extend_from_slice(without_padding(flags, payload)?);
                self.reopen_windows(payload.len() as u32);
            }
            (SETTINGS, CONNECTION) if flags & ACK == 0 => {
                while !payload.is_empty() {
                    let (id, value) = (payload.try_get_u16()?, i64::from(payload.try_get_u32()?));
                    if id == INITIAL_WINDOW {
                        self.windows[STREAM as usize] += value - self.initial_window;
                        self.initial_window = value;
                    }
                }
                self.emit(SETTINGS, ACK, CONNECTION, &[]);
            }
            (PING, CONNECTION) if flags & ACK == 0 => self.emit(PING, ACK, CONNECTION, payload),
            (WINDOW_UPDATE, CONNECTION | STREAM) => {
                let window = &mut self.windows[stream as usize];
                *window += i64::from(payload.try_get_u32()? & NOT_RESERVED);
                ensure!(*window <= NOT_RESERVED.into(), MALFORMED);
            }
            (RST_STREAM, STREAM) | (GOAWAY, CONNECTION) => bail!("the server broke off the call"),
            // Section 4.1: frames of other kinds are to be ignored.
            _ => {}
        }
        Ok(())
    }

    fn send_what_fits(&mut self) {
        loop {
            let room = self.windows[0].min(self.windows[1]).clamp(0, LARGEST_FRAME as i64);
            let length = self.unsent.len().min(room as usize);
            if length == 0 {
                return;
            }
            put_frame(&mut self.output, DATA, 0, STREAM, &self.unsent[..length]);
            consume(&mut self.unsent, length);
            self.windows = self.windows.map(|window| window - length as i64);
        }
    }

    /// TCP's own window holds the server back, so ours need only stay out of the way.
    fn reopen_windows(&mut self, used: u32) {
        self.received += used;
        if self.received >= WINDOW / 2 {
            let increment = std::mem::take(&mut self.received).to_be_bytes();
            self.emit(WINDOW_UPDATE, 0, CONNECTION, &increment);
            self.emit(WINDOW_UPDATE, 0, STREAM, &increment);
        }
    }

    fn emit(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        put_frame(&mut self.output, kind, flags, stream, payload);
    }
}

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MALFORMED: &str = "what came is not gRPC";

/// A frame starts with its length in three bytes, its kind, its flags and its stream.
const HEADER: usize = 9;
const LARGEST_FRAME: usize = 1 << 14;
const NOT_RESERVED: u32 = u32::MAX >> 1;
const CONNECTION: u32 = 0;
const STREAM: u32 = 1;

// Kinds of frame.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

// Flags.
const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;

// Settings.
const HEADER_TABLE_SIZE: u16 = 1;
const ENABLE_PUSH: u16 = 2;
const INITIAL_WINDOW: u16 = 4;

const FIRST_WINDOW: u32 = 65_535;
const WINDOW: u32 = 1 << 20;

/// A message starts with its compression, and its length in four bytes.
const PREFIX: usize = 5;
const UNCOMPRESSED: u8 = 0;

fn put_frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    output.put_uint(payload.len() as u64, 3);
    output.extend([kind, flags]);
    output.put_u32(stream);
    output.extend_from_slice(payload);
}

/// Drops the first bytes, and frees a buffer that is left empty.
fn consume(buffer: &mut Vec<u8>, length: usize) {
    buffer.drain(..length);
    if buffer.is_empty() {
        *buffer = Vec::new();
    }
}

fn without_padding(flags: u8, mut payload: &[u8]) -> Result<&[u8]> {
    let padding = if flags & PADDED != 0 { payload.try_get_u8()? } else { 0 };
    Ok(&payload[..payload.len().checked_sub(padding.into()).context(MALFORMED)?])
}

/// Why the server ended the call, by its last block of headers.
fn reason_in(trailers: &[u8]) -> anyhow::Error {
    let mut decoder = Decoder::new();
    decoder.set_max_table_size(0);
    decoder.set_max_allowed_table_size(0);
    let trailers = decoder.decode(trailers).unwrap_or_default();
    match trailers.iter().find(|(name, _)| name == b"grpc-message") {
        Some((_, message)) => anyhow!("{:?}", percent_decode(message).decode_utf8_lossy()),
        None => anyhow!("the server gave no reason"),
    }
}

#[cfg(test)]
mod tests;
