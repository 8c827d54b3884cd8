// What one lane does with its cache's balance and copies.

fn balance_$lane(member: Member, vector: u32, undoes: bool, x: ptr<function, Values_$lane>) {
    let at = coordinates_$lane(member, vector);
    let balance = load_balance(params.job.lanes[$lane].remedies, at.head, at.column, $width);
    let given = (*x)[vector];
    (*x)[vector] = select((given - balance.means) / balance.scales, given * balance.scales + balance.means, undoes);
}

// Gives the address of the token's line in the first head, or `NOWHERE`. `row` is the checked index
// of the slot that it goes to. A token that claims the line also tags it.
fn find_copy_$lane(member: Member, row: u32, tokens: u32) -> u32 {
    let own = params.job.lanes[$lane].remedies;
#if gathers
    let place = (member.token + params.job.first_entry) % params.job.tokens_per_index;
    let slot = select(member.source_row * params.job.tokens_per_index + place, NOWHERE, member.source_row == NOWHERE);
#elif scatters
    let slot = row;
#else
    let slot = own.first_slot + member.batch * own.entries + member.token;
#end
    if !member.has_token || slot == NOWHERE {
        return NOWHERE;
    }
    let sequence = slot / own.entries;
    let entry = slot % own.entries;
    let line = line_of(own, sequence, entry);
#if claims_lines
    if line >= FIRST_LINES {
        // In a prompt, the token that is one turn of the ring later settles it at once.
        let next_turn = member.token + LINES - FIRST_LINES;
        if next_turn < tokens && shares_line_$lane(entry_of_$lane(member, next_turn, sequence), sequence, line) {
            return NOWHERE;
        }
        for (var token = member.token + 1; token < tokens; token++) {
            let other = entry_of_$lane(member, token, sequence);
            if other == own.entries {
                break;
            }
            if shares_line_$lane(other, sequence, line) {
                return NOWHERE;
            }
        }
    }
    if member.first_head == 0 && member.index == 0 {
        store_tag(own, sequence, line, entry);
    }
    return line_address(own, sequence, line);
#else
    return select(NOWHERE, line_address(own, sequence, line), has_copy(own, sequence, entry));
#end
}

#if claims_lines
// Gives a later token's entry, which is `entries` once the sequence's tokens have ended.
fn entry_of_$lane(member: Member, token: u32, sequence: u32) -> u32 {
    let entries = params.job.lanes[$lane].remedies.entries;
    var other = member;
    other.token = token;
    let slot = load_slot(other);
    let entry = select(entries, min(slot.x - sequence * entries, entries), slot.y == 0);
    return select(entry, NOWHERE, slot.y >= PADDING);
}

fn shares_line_$lane(entry: u32, sequence: u32, line: u32) -> bool {
    let own = params.job.lanes[$lane].remedies;
    return entry < own.entries && line_of(own, sequence, entry) == line;
}
#end

#if reads_copies
fn read_copy_$lane(member: Member, line: u32, x: ptr<function, Values_$lane>) {
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    if line != NOWHERE {
        (*x)[vector] = load_copy(copy_address(params.job.lanes[$lane].remedies, line, at.head, at.column), $width);
    }
#end
}
#end

#if writes_copies
fn write_copy_$lane(member: Member, line: u32, x: ptr<function, Values_$lane>) {
#for vector in $vectors
    let at = coordinates_$lane(member, vector);
    if line != NOWHERE && at.is_real {
        store_copy(copy_address(params.job.lanes[$lane].remedies, line, at.head, at.column), $width, (*x)[vector]);
    }
#end
}
#end
