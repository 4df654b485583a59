//! What a column's name says.

use std::sync::LazyLock;

use arrow::datatypes::DataType;

use super::{Kind, Sample};

/// The first match wins, so `email address` is an email. A phrase matches whole words, with or without the
/// spaces between them.
const PHRASES: &[(Kind, &str)] = &[
    (Kind::Email, "email,e mail,emails,email address,mail,courriel,correo"),
    (Kind::Secret, "password,passwd,password hash,cvv,cvc,security code,security answer"),
    (Kind::Name, "name on card,card holder,card holder name"),
    (Kind::IpAddress, "ip,ipv,ip address,ip addr,remote addr,mac address"),
    (Kind::Iban, "iban"),
    (
        Kind::NationalId,
        "ssn,ssno,sin,soc sec,tax no,id number,medicare id,social security,national id,national insurance,nino,\
         social insurance,tax id,taxpayer id,tax number,tin,itin,nhs number,nhs no,aadhaar,cpf,bsn,dni,pesel,\
         personnummer,steuer id",
    ),
    (Kind::Card, "card,card number,card no,card num,credit card,debit card,cc number,cc num,ccn,pan"),
    (
        Kind::Phone,
        "phone,phones,phone number,phone no,phone num,mobile no,mobile number,cell,contact number,contact no,\
         telephone,tel,mobile,cell phone,fax,msisdn,telefon,telefono",
    ),
    (
        Kind::Document,
        "passport,passport no,passport number,drivers,driver license,driver licence,driving licence,dl number,dl no,\
         license number,licence number,license no,licence no,license plate,licence plate,vin",
    ),
    (
        Kind::RecordNumber,
        "mrn,medical record,account number,account no,acct no,acct num,account num,account nbr,routing number,\
         acct number,bank account,member id,member number,policy number,insurance number,beneficiary id",
    ),
    (Kind::Postcode, "zip,zip code,postal code,post code,postal,plz"),
    (
        Kind::Address,
        "address,addresses,addr,street,street address,address line,birth place,place of birth,adresse,strasse,\
         direccion",
    ),
    (
        Kind::LifeDate,
        "dob,dod,bday,birth dt,born,birth,birth date,birth day,date of birth,death,death date,date of death,died,\
         geburtsdatum",
    ),
    (Kind::Coordinate, "lat,lon,lng,latitude,longitude,gps,coordinates,geolocation"),
    (
        Kind::Name,
        "name,names,first nm,last nm,pat first,pat last,first name,last name,middle name,full name,given name,\
         family name,maiden name,nick name,user name,surname,forename,fname,lname,maiden,patient name,customer name,\
         vorname,nachname,prenom,nombre,apellido",
    ),
];

/// Phrases that also count at the end of a word, as in `homephone`.
const ENDINGS: [&str; 9] = ["phone", "ssn", "dob", "email", "firstname", "lastname", "zipcode", "address", "birthdate"];

/// A last word that makes the column a fact about the thing, as in `card type`.
const QUALIFIERS: &str = "type,kind,count,status,flag,verified,valid,confirmed,consent,opt,in,out,enabled,brand,\
    network,issuer,provider,carrier,domain,length,format,source,at,updated,country,state,fee,amount,balance,limit,\
    price,bill,plan,model,rate,weight,cause,year,month,os,app,present,sent,opened,version";

/// Words before `name` that make it the name of a thing.
const THINGS: &str = "product,item,file,table,column,field,company,business,organization,organisation,org,brand,\
    category,country,city,state,region,county,nation,department,dept,drug,medication,plan,payer,event,project,host,\
    server,domain,schema,test,code,status,type,class,role,group,team,store,school,track,album,genre,playlist,course,\
    model,service,tag,metric,app,campaign,currency,language,unit,day,month,facility,hospital,bank,procedure,diagnosis,\
    package,site,page,job,step,color,colour,branch,task,rule,device,report";

/// Names of people only when they are the whole name.
const ALONE: &str = "first,last,middle,given,family";

static COMPACT_PHRASES: LazyLock<Vec<(Kind, Vec<String>)>> = LazyLock::new(|| {
    PHRASES
        .iter()
        .map(|(kind, list)| (*kind, list.split(',').map(|phrase| phrase.replace(' ', "")).collect()))
        .collect()
});

/// Splits `BillingPostalCode`, `billing_postal_code` and `address2` into words, without the digits.
pub fn words(name: &str) -> String {
    let letters: Vec<char> = name.chars().collect();
    let mut words = String::new();
    for (at, letter) in letters.iter().enumerate() {
        let after_small = at > 0 && letters[at - 1].is_lowercase();
        let before_small = letters.get(at + 1).is_some_and(|next| next.is_lowercase());
        if !letter.is_alphabetic() || (letter.is_uppercase() && (after_small || before_small)) {
            words.push(' ');
        }
        words.extend(letter.to_lowercase().filter(|letter| letter.is_alphabetic()));
    }
    words.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Whether the name is of a place or a thing, whose values may look like people's names or addresses.
pub fn names_a_thing(sample: &Sample) -> bool {
    sample.words().split(' ').any(|word| listed(THINGS, word))
}

/// Whether the name is a placeholder, such as `c7`.
pub fn says_nothing(sample: &Sample) -> bool {
    listed(",c,col,column,f,field,v,var,x,unnamed", &sample.words())
}

/// Judges the leaf's own name, then that of each struct around it: all of `address.city` is an address.
pub fn kind(sample: &Sample) -> Option<Kind> {
    let own = sample.words();
    if listed(QUALIFIERS, own.rsplit(' ').next().unwrap_or_default()) {
        return None;
    }
    let parent = sample.path.iter().rev().nth(1).map(|parent| words(parent)).unwrap_or_default();
    let own = if own == "name" { format!("{parent} name") } else { own };
    let around = sample.path.iter().rev().skip(1).map(|name| words(name));
    std::iter::once(own)
        .chain(around)
        .find_map(|words| kind_of_words(words.trim()).filter(|&kind| suits(kind, &sample.data_type)))
}

fn kind_of_words(name: &str) -> Option<Kind> {
    if listed(ALONE, name) {
        return Some(Kind::Name);
    }
    let words: Vec<&str> = name.split(' ').take(16).collect();
    let runs: Vec<String> = (1..=3).flat_map(|len| words.windows(len).map(<[&str]>::concat)).collect();
    let has = |phrase: &String| {
        runs.contains(phrase) || (ENDINGS.contains(&phrase.as_str()) && words.iter().any(|word| word.ends_with(phrase)))
    };
    let kind = COMPACT_PHRASES.iter().find(|(_, phrases)| phrases.iter().any(has))?.0;
    let refers = words.len() > 1 && matches!(words.last(), Some(&("id" | "key")));
    let excluded = match kind {
        Kind::Name => refers || words.windows(2).any(|pair| pair[1] == "name" && listed(THINGS, pair[0])),
        Kind::NationalId | Kind::Document | Kind::RecordNumber => false,
        _ => refers,
    };
    (!excluded).then_some(kind)
}

fn suits(kind: Kind, data_type: &DataType) -> bool {
    match kind {
        _ if data_type == &DataType::Boolean || data_type.is_nested() => false,
        Kind::LifeDate => !data_type.is_floating(),
        _ if data_type.is_temporal() => false,
        Kind::Name | Kind::Address | Kind::Email => !data_type.is_numeric(),
        _ => true,
    }
}

fn listed(list: &str, word: &str) -> bool {
    list.split(',').any(|entry| entry == word)
}
